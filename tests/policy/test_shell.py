"""What the parser reports of a line, and what rules make of that."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from daemon_runtime.base.errors import InputError
from daemon_runtime.policy.shell.commands import Command
from daemon_runtime.policy.shell.parser import MAX_LENGTH, parse_command_line
from daemon_runtime.policy.shell.rules import parse_rule

COMMIT = "git commit -m \"$(cat <<'EOF'\nMend `parse` (it's $5) && more\n\n1) git push --force\nEOF\n)\""


def commands(text):
    line = parse_command_line(text)
    assert line.unknown == ""
    return line.commands


def runs(text, *rules):
    line, parsed = parse_command_line(text), list(map(parse_rule, rules))
    for rule in parsed:
        for command in filter(rule.permits, line.commands):
            assert rule.program is None or rule.program == command.words[0]
    return not line.unknown and all(it.is_free or any(rule.permits(it) for rule in parsed) for it in line.commands)


def is_caught(text, rule):
    return any(map(parse_rule(rule).catches, commands(text)))


@pytest.mark.parametrize(
    "text",
    [
        "cd sub && python3 t.py",
        "NODE_ENV=test FOO=1 python3 t.py",
        "timeout 5 git status",
        "time nice -n 5 timeout -k 1 5s env A=1 git status",
        "# look first\ngit status # then\n",
        COMMIT,
        COMMIT + " && git log -1",
        'git commit -m "$(cat <<EOF\nOn $(git branch --show-current)\nEOF\n)"',
        "git commit -F - <<'EOF'\nGrüße $(rm x)\nEOF",
        "python3 - <<EOF 2>&1 | tail -5\nprint('$HOME', \"a\", \\\n  1)\n  EOF\nEOF",
        "cat > a.py <<'EOF' && python3 a.py\nprint(1)\nEOF\ngit status",
        "git log --oneline | grep -i -A 3 'a b' | cut -d' ' -f1 | sort -rn -k2,2 | uniq -c | head -n 5 | wc -l",
        "git log | sed -n '1,5p' | tr a-z A-Z | jq -r '.a[] | .b'",
        "git diff HEAD~1 HEAD@{2} stash@{0} a^ --format=%h -- '*.py' src/*.py {a,b}.txt",
        "git status \\\n  --short\\\n  --branch",
        "git a | git b | git c\ngit d >f\n\\git e | git f | git g\nif git h 2>&1; then git i; fi",
        "git a | git b | git c\nfor a in b; do git d >f; done\ngit a | git b | git c\n[ -f a ] && git e >f",
        "git fetch &&\n  git status ||\n  true",
        'for f in *.py $(git ls-files); do python3 "$f" "${f%.py}.out" $f/$f.d; done',
        'git ls-files | while IFS= read -r f; do echo "${f##*/} ${N:-0} ${#f}"; done',
        'if [ -f "$f" ] && [[ $a == b* || -z $c ]]; then git a; elif [ $? -eq 1 ]; then git b; else exit 1; fi',
        'case "$1" in a|b) git a;; *) git b;; esac',
        "set -euo pipefail; export CI=1; x=$(git rev-parse HEAD); printf '%s\\n' \"$x\"; unset x",
        "(cd sub; git status) & wait; { git a; git b; } >/dev/null 2>&1; ! git diff --quiet",
        "LC_ALL=C GIT_PAGER=cat GIT_AUTHOR_NAME=a PYTHONUNBUFFERED=1 git log",
        "git diff <(git show a) `git a` `git b` $((1 + 2)) $'a\\n' <<< x",
        'python3 -c "\nimport re\nprint(re.match(\'a$\', \\"b\\"))\n"',
        "'git' \"status\"; \\git st\\atus",
        "",
    ],
)
def test_everyday_lines_run(text):
    assert parse_command_line(text).unknown == ""
    assert runs(text, "git:*", "python3:*")


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"git status{joiner}rm a"
            for joiner in (" && ", ";", "\n", " | ", " & ", " || ", " |& ", "\n\\\n ", " #\\\n")
        ),
        *("git $(rm a)", "git `rm a`", 'git "a $(rm a)"', "git <(rm a)", "A=$(rm a) git", "git >$(rm a)"),
        *("git `git` `rm a`", "git ${a:-$(rm a)}", "git ${a:-`rm a`}", 'git "$\\\n(rm a)"', "git `git \\`rm a\\``"),
        *("git <<E\n`rm a`\nE", "git <<E\n  $(rm a)\nE", "git <<E\nE\\\n\nrm a\nE", "git <<E\n$\\\n(rm a)\nE"),
        *("git <<E\n E\n'\nE\nrm a\n'", "git <<A <<B\nA\n'\nB\nrm a #'", "git $(git <<E\nE)\nrm a\nE\n)"),
        *("git\\\nk", "git\rx", "gitk", "./git", "/tmp/git", "git=1 rm a", "timeout 5 A=/../rm git", "'A=1' git"),
        *("PATH=. git a", "PATH=.; git a", "export PATH=.; git a", "env PATH=. git a", "PATH+=:. git a", "path=. git"),
        *("GIT_SSH_COMMAND=rm git a", "LD_PRELOAD=a git", "PYTHONPATH=. python3", "PAGER=rm git", "HOME=. git a"),
        *("printf -v PATH .; git", "printf %n PATH; git", "read PATH; git", "for PATH in .; do git; done"),
        *("command export A=$a", "'export' A=$a", "LC_ALL=zh_TW.BIG5\ngit", "printf %d 'path[$(rm a)]'"),
        *("unset PATH; git", "echo ${PATH:=.}", "echo {PATH}>f", "wait -p PATH", "declare -n a=PATH", "set -k"),
        *("echo $((a))", "((a))", "echo $[a]", "echo ${a[b]}", "echo ${a:b}", "echo ${!a}", "echo ${a@P}", "a[b]=1"),
        *("[[ $a -eq 1 ]]", "[[ -v $a ]]", "[ -v 'a[$(rm a)]' ]", "[ $a ]", '[ "$a" "$b" ]', "RANDOM=$a", "PS4=$a"),
        *("git() { rm a; }; git", "alias git=rm", "trap 'rm a' EXIT", "eval git", "$CMD", "g?t", "{rm,a}", "source a"),
        *("time { rm a; }", "coproc rm a", "command eval rm", "builtin eval rm", "exec rm a", "env -S 'rm a'"),
        *("sort -o a", "sort --compress-program=rm", "sort a", "uniq - a", "head a", "head -5 *", "cat $a", "tee a"),
        *("grep -r a", "grep a b", "grep -e a b", "grep -f a", "sed 1e", "sed -n 1p a", "jq . a", "wc --files0-from=a"),
        *("echo *(e:rm:)", "echo ${(e)a}", "echo $a[b]", "echo $~a", "=rm a", "echo >!a", "repeat 1 rm a"),
    ],
)
def test_nothing_else_gets_past_the_rules(text):
    assert not runs(text, "git:*", "python3:*")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a  'b c' \"d\"'e'\\ f '' $'\\t' {} [ ~/x", ("a", "b c", "de f", "", "\t", "{}", "[", "~/x")),
        ("a $b \"$c\" *.py {d,e} [f] ~g $'\\x41' '*'", ("a", *[None] * 7, "*")),
        ("A=1 timeout 5 a >f b 2>&1 c", ("a", "b", "c")),
        ("PATH=/x B=1 a", ("PATH=/x", "a")),
        (COMMIT, ("git", "commit", "-m", "Mend `parse` (it's $5) && more\n\n1) git push --force")),
    ],
)
def test_words(text, words):
    assert commands(text)[-1].words == words


@pytest.mark.parametrize(
    ("text", "files"),
    [
        ("a <i >o 2>>e &>b >|c >&d", "<i >o >e >b >c >d"),
        ("a >/dev/null 2>&1 </dev/null >&2 2>&- >/dev/stderr < <(b) <<<c", ""),
        ("cd s && a >f", ">s/f"),
        ("cd s; a >f", ">f >s/f"),
        ("cd s\na >f", ">f >s/f"),
        ("cd s && cd t && a >../f || b >g", ">s/t/../f >g >s/g >s/t/g"),
        ("a || cd s && b >f", ">f >s/f"),
        ("! cd s && b >f", ">f >s/f"),
        ("(cd s && a >f); b >g", ">s/f >g"),
        ("cd s && { cd t; a; } >f", ">s/f"),
        ("cd s >f && cat <<E >g\nE", ">f >s/g"),
        ("cd && a >f >'~/g' >/h", ">~/f >~/./~/g >/h"),
        ("cd link && cd .. && a >f", ">./f >link/../f"),
        ("cd $a && b >/f >~/g", ">/f >~/g"),
    ],
)
def test_redirections(text, files):
    line = parse_command_line(text)
    assert ([f"{'>' if it.writes else '<'}{it.path}" for it in line.files], line.unknown) == (files.split(), "")


@pytest.mark.parametrize(
    "text",
    [
        *("$CMD", "eval a", "a 'b", "if a", "a >$f", "a >*.txt", "cd $a; b >f", "cd -; a >f", "a <<E\nb", "a\0"),
        *("a >/dev/tcp/example.org/80", "a <f >/dev/stdin", "a 1<f >/dev/stdout", "a >/proc/self/cwd/f"),
        "while a; do b >f; cd ..; done",
        pytest.param("a " * MAX_LENGTH, id="long"),
        pytest.param("a|" * 5000 + "a", id="operators"),
        pytest.param("a $(" * 500 + "b" + ")" * 500, id="deep"),
    ],
)
def test_what_cannot_be_known_is_said_with_a_remedy(text):
    assert "; " in parse_command_line(text).unknown


def test_a_long_list_is_not_a_deep_one():
    assert len(commands(" && ".join(["a"] * 900))) == 900


@pytest.mark.parametrize(
    ("rule", "permitted", "others"),
    [
        ("git status", ["git  'status'", "git status 2>&1"], ["git status -s", "git status $X", "git 'status -s'"]),
        ("git log:*", ["git log", "git log $X"], ["git logs", "git $X", "git -C . log", "git log$X", "'git log'"]),
        ("git log *", ["git log", "git log -1"], ["git logs"]),
        ("ls*", ["ls", "lsof -i"], ["als", "ls_PATH=1 rm"]),
        ("git * main", ["git merge main", "git push origin main"], ["git main", "git merge $main", "git a main b"]),
        ("* --version", ["node --version"], ["node -v"]),
        ("rm build/*", ["rm build/a", "rm build/*.o"], ["rm a", "rm build/$X"]),
        ("ls *.py", ["ls *.py", "ls a.py"], ["ls a.c"]),
        ("expr 2 \\* 3", ["expr 2 '*' 3"], ["expr 2 + 3"]),
        ('ls "$DIR":*', ['ls "$DIR" -l'], ["ls $OTHER", 'DIR=/etc; ls "$DIR"']),
        ("git commit -m ':*", ["git commit -m 'a b'"], ["git commit -a"]),
        ("npm test 2>&1", ["npm test 2>&1"], ["npm test a"]),
        ("NODE_ENV=test npm start", ["NODE_ENV=test npm start"], ["npm start", "NODE_ENV=live npm start"]),
        ("PYTHONPATH=* pytest:*", ["PYTHONPATH=$PWD pytest -q"], ["PYTHONPATH=a rm pytest", "PATH=a pytest"]),
        ("PATH=/opt/bin:*", ["PATH=/opt/bin"], ["PATH=/opt/bin rm a"]),
        ("timeout 5 make:*", ["timeout 5 make a"], ["timeout 5 rm"]),
    ],
)
def test_a_rule_permits_strictly(rule, permitted, others):
    assert [it for it in permitted if not (runs(it, rule) and is_caught(it, rule))] == []
    assert [it for it in others if runs(it, rule)] == []


PUSHES = [
    *("git  push", "git -C . push", "git -c a=b --no-pager push", "/usr/bin/git push", "GIT push", "git $X", "git p*"),
    *("env git push", "env -i A=1 git push", "sudo git push", "sudo -u a nice git push", "sudo $X", "PATH=. git push"),
    *("xargs git push", "xargs git", "xargs -I X git X", "find . -exec git push \\;", "ssh host 'git push'"),
    *("bash -c 'git push'", "sh -ec 'cd a; git -C \"a b\" push'", 'bash -c "$X"', "echo a | sh", "env -S 'git push'"),
    *("git -c alias.p=push p", "git config alias.p push", "git submodule foreach git push",),
    *('git -c "$A" p', "echo a | sudo -s", "export GIT_SSH_COMMAND='git push'"),
    *("git-push", "timeout $T git push"),
    *("git rebase -x 'git push'", "GIT_EDITOR='git push' git commit", "uv run git push", "my-wrapper git push"),
]  # fmt: skip
NO_PUSHES = [
    *('git commit -m "push the fix"', "git log --grep push", "git stash push", "git --no-pager log --grep push"),
    *('git -C "$DIR" status', "git add *.py $X", "echo git push", "sudo ls $X", "xargs git add"),
    *("git -c alias.p=", "command -v git", "bash -c 'git status'", COMMIT),
    *("bash build.sh", 'find "$DIR" -name "*.py"', "find . -exec wc {} +", "git checkout push", "uv run pytest $X"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("rule", "caught", "others"),
    [
        ("git push:*", PUSHES, NO_PUSHES),
        ("git push", ["git push origin"], ["git pull"]),
        (
            "git push --force:*",
            [f"git push {it}" for it in ("origin main --force", "-f", "-uf a", "--force-with-lease", "a +main", "$X")],
            ["git push", "git push --follow-tags", "git add -f a", 'git push origin "fix/$X"'],
        ),
        ("git commit --no-verify:*", ["git commit -nm a", "git commit --no-veri"], [COMMIT, "git commit --no-edit"]),
        ("git commit --amend:*", ["git commit -a --amend"], ["git commit -am a"]),
        ("git push * main", ["git push origin HEAD:main"], ["git push origin mainline"]),
        ("rm -rf:*", ["rm -fr a", "rm a -R -f", "rm --recursive --force a"], ["rm -f a", "rm *.pyc", "git rm -rf a"]),
        ("rm -rf /", ["rm -rf a //", "rm -rf /*", 'rm -rf "$A/"'], ["rm -rf /tmp/a", "rm -rf build/"]),
        ("rm:*", ["xargs rm", "find . -exec rm {} +", "/bin/rm a"], ["git rm a", "grep rm a", "rmdir a"]),
        ("cat .env", ["cat -n a ./.env", "cat .e*", "cat app/.env"], ["cat .envrc", "cat *.py"]),
        ("curl -X POST:*", ["curl a -XPOST", "curl --request=post a"], ["curl -X GET a"]),
        ("pip install:*", ["pip3 install a", "python3 -m pip install a", "uv pip install a"], ["pip show install"]),
        ("npm run deploy:*", ["npm run deploy:live"], ["npm run build"]),
        ("find * -delete", ["find . -name a -delete"], ["find . -depth -ls"]),
        (
            "gh pr merge:*",
            ["gh pr merge 1", "gh pr -R a/b merge", "gh $X", 'gh pr "$X"'],
            ["gh pr view $N", 'gh pr create --title merge --body "$(git log -1)"'],
        ),
        ("kubectl delete:*", ["kubectl -n a delete b", "kubectl -n $A get"], ['kubectl -n "$A" get pods']),
        ("docker compose down -v:*", ["docker compose -f a.yml down --volumes"], ["docker compose down"]),
        ("docker compose down --volumes:*", ["docker compose down -v"], ["docker compose down -t 1"]),
        ("nohup:*", ["nohup a", "bash -c 'nohup a'"], ["a"]),
        ("*secret*", ["cat my-secret.txt", "sudo cat secret"], ["cat a"]),
    ],
)
def test_a_rule_catches_generously(rule, caught, others):
    assert [it for it in caught if not is_caught(it, rule)] == []
    assert [it for it in others if is_caught(it, rule)] == []


def test_a_command_made_by_hand_is_judged_by_its_words():
    rule = parse_rule("git push:*")
    assert rule.permits(Command(("git", "push", None), "", False))
    assert rule.catches(Command(("git", None), "", False))


@pytest.mark.parametrize("rule", ["", ":*", "a && b", "a | b:*", "a > f", "a 'b", "Bash(git:*)", "git:* push", "# a"])
def test_a_rule_that_can_match_nothing_is_refused(rule):
    with pytest.raises(InputError, match="; "):
        parse_rule(rule)


def test_threads_do_not_disturb_each_other():
    lines = [f"a {number} && {COMMIT}" for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(parse_command_line, lines)) == list(map(parse_command_line, lines))


def test_rules_load_no_grammar():
    program = "import sys, daemon_runtime.policy.shell.rules; sys.exit('tree_sitter' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
