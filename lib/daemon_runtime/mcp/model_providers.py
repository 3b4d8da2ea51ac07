"""The cloud providers that `claude` can use in place of Anthropic's API. Light, since the proxy loads it first."""

from collections.abc import Mapping

from daemon_runtime.base.environment import is_on

MESSAGES_PATHS = r"/v1/(messages(/count_tokens)?|models(/\w[\w.-]*)?)"
CLOUD_PREFIXES = {
    "aws": ("AWS_",),
    "google": ("GOOGLE_", "GCLOUD_", "CLOUD_ML_", "CLOUDSDK_", "VERTEX_"),
    "azure": ("AZURE_",),
}
"""How the variables start that each cloud's libraries read."""


class Provider:
    """`routes` has the base URL for each pattern of paths, where `{NAME}` is a variable's value.

    `keys` are the variables that stand in for the cloud's own sign-in, and `service` is its name in an AWS signature.
    """

    def __init__(
        self, name: str, cloud: str, url_variable: str, routes: Mapping[str, str], keys: tuple[str, ...] = (),
        service: str = "",
    ) -> None:  # fmt: skip
        self.switch, self.skip_variable = f"CLAUDE_CODE_USE_{name}", f"CLAUDE_CODE_SKIP_{name}_AUTH"
        self.cloud, self.url_variable, self.routes, self.keys, self.service = cloud, url_variable, routes, keys, service


_BEDROCK_KEYS = ("AWS_BEARER_TOKEN_BEDROCK",)
# A name, or an ARN with its separators escaped.
_BEDROCK_MODEL = r"(?!.*\.\.)\w([\w.:-]|%3A|%2F)*"
PROVIDERS = (
    Provider(
        "BEDROCK", "aws", "ANTHROPIC_BEDROCK_BASE_URL",
        {
            f"/model/{_BEDROCK_MODEL}/(invoke(-with-response-stream)?|count-tokens)":
                "https://bedrock-runtime.{AWS_REGION}.amazonaws.com",
            f"/inference-profiles(/{_BEDROCK_MODEL})?": "https://bedrock.{AWS_REGION}.amazonaws.com",
        },
        _BEDROCK_KEYS, "bedrock",
    ),
    Provider(
        "MANTLE", "aws", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
        {MESSAGES_PATHS: "https://bedrock-mantle.{AWS_REGION}.api.aws/anthropic"}, _BEDROCK_KEYS, "bedrock-mantle",
    ),
    Provider(
        "ANTHROPIC_AWS", "aws", "ANTHROPIC_AWS_BASE_URL",
        {MESSAGES_PATHS: "https://aws-external-anthropic.{AWS_REGION}.api.aws"}, ("ANTHROPIC_AWS_API_KEY",),
        "aws-external-anthropic",
    ),
    Provider(
        "VERTEX", "google", "ANTHROPIC_VERTEX_BASE_URL",
        {
            "/projects/{ANTHROPIC_VERTEX_PROJECT_ID}/locations/{CLOUD_ML_REGION}"
            r"/publishers/anthropic/models/\w[\w.@-]*:(streamR|r)awPredict":
                "https://{CLOUD_ML_REGION}-aiplatform.googleapis.com/v1",
        },
    ),
    Provider(
        "ANTHROPIC_GOOGLE_CLOUD", "google", "ANTHROPIC_GOOGLE_CLOUD_BASE_URL",
        {
            MESSAGES_PATHS: "https://claude.googleapis.com/v1/projects/{ANTHROPIC_GOOGLE_CLOUD_PROJECT}"
            "/locations/{ANTHROPIC_GOOGLE_CLOUD_LOCATION}/workspaces/{ANTHROPIC_GOOGLE_CLOUD_WORKSPACE_ID}/invoke",
        },
    ),
    Provider(
        "FOUNDRY", "azure", "ANTHROPIC_FOUNDRY_BASE_URL",
        {MESSAGES_PATHS: "https://{ANTHROPIC_FOUNDRY_RESOURCE}.services.ai.azure.com/anthropic"},
        ("ANTHROPIC_FOUNDRY_AUTH_TOKEN", "ANTHROPIC_FOUNDRY_API_KEY"),
    ),
)  # fmt: skip


def chosen_providers(environ: Mapping[str, str]) -> list[Provider]:
    return [provider for provider in PROVIDERS if is_on(environ, provider.switch)]
