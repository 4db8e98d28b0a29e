"""Keeping the credentials in URLs and commands out of all that is printed or saved."""

import re

MASK = "***"

# A secret key may hold a slash, but host:8000/a@b is a port and a path. On the Hub, @ is a branch.
USER_INFO = r"(?:[^/\s?]+|[^/\s:@]+:(?!\d+[/?])[^\s@]+)@"
_IN_URL = re.compile(rf"(?<!hf)://{USER_INFO}")
_IN_MISTYPED_URL = re.compile(r"(?<![\w.%+-])(?!pipe:)[\w.%+-]+:[^\s/@]+@(?=[\w.-]+[:/])")
_QUERY = re.compile(r"""(https?://[^\s?'"]+\?)((?:(?!::\w+://)[^\s'"])*[^\s'".,:;)])""", re.I)
_HARMLESS_PARAMETERS = {"alt", "dl", "download", "generation", "raw", "versionid"}
# In a command. What starts with $ is only the name of a variable.
_IN_COMMAND = re.compile(
    r"""((?:['"](?:[\w-]*(?:authorization|token|key|cookie)):\s*(?:bearer|basic|token)?\s*)"""
    r"""(?![\s$]|bearer|basic|token))[^'"]+"""
    r"""|((?:\s-u\s*|\s--(?:user|[\w-]*(?:password|token|secret|bearer|key))[\s=]"""
    r"""|\b\w*(?:password|token|secret|key)\w*=)['"]?)[^\s$'"][^\s'"]*""",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    before, pipe, command = text.partition("pipe:")
    text = before + pipe + _IN_COMMAND.sub(lambda m: (m[1] or m[2]) + MASK, command)
    text = _IN_URL.sub(f"://{MASK}@", text)
    text = _IN_MISTYPED_URL.sub(f"{MASK}@", text)
    return _QUERY.sub(lambda m: m[1] + "&".join(map(_redact_parameter, m[2].split("&"))), text)


def _redact_parameter(parameter: str) -> str:
    name, equals, _ = parameter.partition("=")
    if name.lower() in _HARMLESS_PARAMETERS:
        return parameter
    return f"{name}={MASK}" if equals else MASK
