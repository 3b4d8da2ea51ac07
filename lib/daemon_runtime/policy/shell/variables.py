"""Which variables change what a command runs."""

import re

from daemon_runtime.policy.shell.commands import Unknowable

# The shell evaluates what is assigned to these, as arithmetic or as a prompt, and so runs the substitutions in it.
_EVALUATED = re.compile(
    r"S?RANDOM|SECONDS|LINENO|OPTIND|HIST(CMD|SIZE)|SAVEHIST|MAILCHECK|BASHPID|BASH_\w+|E?[UG]ID|PPID|SHLVL|COLUMNS|LINES"
    r"|FUNCNEST|TMOUT|KEYTIMEOUT|LISTMAX|ERRNO|TRY_BLOCK_\w+|ZLE_\w+|PS[0-4]|R?PROMPT\w*"
)
_HARMLESS = re.compile(
    r"GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL|DATE)|GIT_(TERMINAL_PROMPT|OPTIONAL_LOCKS|LFS_SKIP_SMUDGE|MERGE_AUTOEDIT)"
    r"|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|HASHSEED|IOENCODING|UTF8|FAULTHANDLER|DEVMODE)|PYTEST_DISABLE_PLUGIN_AUTOLOAD"
    r"|NODE_(ENV|NO_WARNINGS|DEBUG)|RUST_(LOG|BACKTRACE)|CARGO_(TERM_COLOR|INCREMENTAL)|CGO_ENABLED"
    r"|PIP_(DISABLE_PIP_VERSION_CHECK|NO_INPUT|NO_CACHE_DIR)|(?i:no_proxy)"
)
_CHANGES_WHAT_RUNS = re.compile(
    # The settings of loaders, shells, interpreters and the tools that start other programs.
    r"(LD|DYLD|GLIBC|GCONV|GIT|GH|SSH|SUDO|XDG|ZSH|NODE|BUN|DENO|COREPACK|PIP|PIPX|UV|POETRY|CONDA|PYTEST|COVERAGE|GEM"
    r"|BUNDLE|CARGO|RUSTUP|CGO|CMAKE|CCACHE|JAVA|_JAVA|JDK|MAVEN|GRADLE|DOTNET|CORECLR|DOCKER|COMPOSE|HELM|ANSIBLE|TF_CLI"
    r"|OPENSSL|SSL|CURL|RSYNC|TAR|PHP|LUA|R|ERL|GTK|QT|PYENV|RBENV|ASDF|MISE|NIX|CLAUDE|GRANTGATE)_\w*"
    r"|(BASH|PYTHON|PERL|RUBY|RUSTC|RUSTDOC|LESS|MAKE|HG|SVN|CVS|VIM|MALLOC)\w*|(?i:(npm|pnpm)_config_\w*|yarn_\w*|\w*_proxy)"
    # Names that say that they hold a program, its options, or where programs and settings are found.
    r"|[A-Z0-9_]*(PATH|HOME|SHELL|EDITOR|PAGER|BROWSER|VISUAL|ASKPASS|COMMAND|CMD|PROGRAM|EXEC|EXECUTABLE|WRAPPER|RUNNER"
    r"|LAUNCHER|HELPER|HOOKS?|PLUGINS?|PRELOAD|STARTUP|OPTS?|OPTIONS|FLAGS|ARGS|CONFIG|CONF|(CONFIG|CONF|RC)_?(FILE|DIR)"
    r"|_BIN|_BINARY|_EXE|_MODULES?|_RSH|_CA_BUNDLE)|(WGET|INPUT|NET|PSQL|PYLINT|CONDA|MAIL|SCREEN)RC"
    r"|ENV|VIRTUAL_ENV|PWD|OLDPWD|DIRSTACK|ZDOTDIR|GLOBIGNORE|EXECIGNORE|POSIXLY_CORRECT|HISTFILE|FCEDIT|EXINIT|ARGV0|STTY"
    r"|CC|CXX|CPP|FC|LD|AR|AS|NM|RM|RANLIB|STRIP|LDLIBS|GNUMAKE\w*|GO(ROOT|ENV|PROXY|TOOLCHAIN|WORK|BIN|AUTH|CACHEPROG)"
    r"|GZIP|ZIP|UNZIP|TAPE|HOSTALIASES|AGENT_SUB|GRANT_ID"
    # zsh ties these to the ones above, or to its own tables.
    r"|(cd|f|man|module_|mail)?path|commands|(dis_)?(functions|[gs]?aliases)|options|nameddirs|dirstack|histchars"
)
_LOCALE = re.compile(r"LANG|LC_ALL|LC_CTYPE")
_PAGER_OR_EDITOR = re.compile(r"\w*(PAGER|EDITOR)")


def is_harmless(name: str, value: str | None) -> bool:
    """Whether setting the variable leaves a command what it seems to be. `value` is None where it is computed."""
    if _EVALUATED.fullmatch(name):
        if value and value.isdecimal():
            return not name.startswith("BASH_")
        raise Unknowable(f"the shell evaluates what `{name}` is set to; leave it as it is, or use another name")
    if _LOCALE.fullmatch(name):
        # In some older encodings, the byte of a backslash or a quote can be half of a character.
        return bool(value is not None and re.fullmatch(r"|C|POSIX|\w+\.(?i:utf-?8)", value))
    if value in ("", "cat", "true", ":") and _PAGER_OR_EDITOR.fullmatch(name):
        return True
    return bool(_HARMLESS.fullmatch(name)) or not _CHANGES_WHAT_RUNS.fullmatch(name)
