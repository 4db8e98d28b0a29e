"""Masks the credentials in URLs and commands before they are printed or saved."""

import re

MASK = "***"

# A secret key may hold a slash, but host:8000/a@b is a port and a path. On the Hub, @ is a branch.
USER_INFO = r"(?:[^/\s?]+|[^/\s:@]+:(?!\d+[/?])[^\s@]+)@"
BUCKET_USER_INFO = r"(?:[^/\s?]+|[^/\s:@]+:[^\s@]+)@"  # A bucket has no port.
_IN_URL = re.compile(rf"(?<=s3|gs|cs)://{BUCKET_USER_INFO}|(?<!hf)://{USER_INFO}", re.I)
_IN_MISTYPED_URL = re.compile(r"(?<![\w.%+-])(?!pipe:)[\w.%+-]+:[^\s/@]+@(?=[\w.-]+[:/])")
_QUERY = re.compile(r"""(https?://[^\s?'"]+\?)((?:(?!::\w+://)[^\s'"])*[^\s'".,:;)])""", re.I)
_HARMLESS_PARAMETERS = {"alt", "dl", "download", "generation", "raw", "versionid"}
SHARD_WORD = re.compile(r"""[^\s'"<>|;&=]+\.(?:tar(?:\.\w+)?|tgz)\b""", re.IGNORECASE)
_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s|;&<>])+|[|;&]+""")
_VARIABLE = r"\$\w+|\$\{\w+}"
# This matches options, small numbers, variables and the usual subcommands of storage clients.
_HARMLESS_WORD = re.compile(
    rf"""--[a-z-]*|-[A-Za-z]?|-[sSfLkqnNcd]+|-q?O-|\d{{1,3}}|"?(?:{_VARIABLE})"?"""
    rf"""|"[\w-]+: ?(?:Bearer |Basic )?(?:{_VARIABLE})"|(?:/dev/(?:null|stdout))"""
    r"|s3|cp|cat|get|storage|dfs|fs|blob|download"
)
_TAKES_A_SECRET = re.compile(r"-[pubP]|--[\w-]*(?:pass|token|secret|key|user|cookie|bearer)[\w-]*")


def redact(text: str) -> str:
    """Mask the credentials of any URLs in a message."""
    text = _IN_URL.sub(f"://{MASK}@", text)
    text = _IN_MISTYPED_URL.sub(f"{MASK}@", text)
    return _QUERY.sub(lambda m: m[1] + "&".join(map(_redact_parameter, m[2].split("&"))), text)


def redact_address(address: str) -> str:
    """Mask the credentials in a setting's value: a path, a URL or a `pipe:` command."""
    before, pipe, command = address.partition("pipe:")
    return redact(before) + pipe + redact_command(command)


def redact_command(command: str) -> str:
    """Mask every word of a shell command except its programs, options, variables and shards."""
    previous = "|"  # The first word is a program, as after a pipe.

    def masked(match: re.Match[str]) -> str:
        nonlocal previous
        word, before = match[0], previous
        starts_command = before[0] in "|;&"
        if not (starts_command and re.match(r"\w+=", word)):  # NAME=value precedes the program.
            previous = word
        is_program = starts_command and re.fullmatch(r"[\w./~+-]+", word)
        if word[0] in "|;&" or is_program or re.fullmatch(rf'"?(?:{_VARIABLE})"?', word):
            return word
        if re.fullmatch(rf"""['"]?{SHARD_WORD.pattern}(\?\S*)?['"]?""", word, re.IGNORECASE):
            return redact(word)
        is_secret_value = word[0] != "-" and _TAKES_A_SECRET.fullmatch(before)
        if _HARMLESS_WORD.fullmatch(word) and not is_secret_value:
            return word
        assignment = re.fullmatch(r"([A-Z][A-Z_]+=|--[a-z-]+=)(.*)", word)
        if assignment and re.fullmatch(rf'"?(?:{_VARIABLE})"?', assignment[2]):
            return word
        shards = map(redact, SHARD_WORD.findall(word))
        return " ".join([assignment[1] + MASK if assignment else MASK, *shards])

    return _WORD.sub(masked, command)


def _redact_parameter(parameter: str) -> str:
    name, equals, _ = parameter.partition("=")
    if name.lower() in _HARMLESS_PARAMETERS:
        return parameter
    return f"{name}={MASK}" if equals else MASK
