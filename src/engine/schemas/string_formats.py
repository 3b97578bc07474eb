"""The values of `format` as patterns, after the RFCs that JSON Schema names for them."""

_HEX = "[0-9a-fA-F]"

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(\d{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_CLOCK})"
# As in ISO 8601 and the validators, any unit may be left out. Or else PT1H30S would become PT1H30M.
_HOURS = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_EMAIL = rf"{_WORD}(\.{_WORD})*@({_HOSTNAME}|\[{_IPV4}\])"


def _ipv6() -> str:
    """Return the pattern for eight groups, or for fewer around `::`. An IPv4 address may be the last two."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{7}}{group}", f"({group}:){{6}}{_IPV4}"]
    for before in range(8):
        room = 7 - before
        ends = [""]
        if room >= 1:
            ends.append(f"({group}:){{0,{room - 1}}}{group}")
        if room >= 2:
            ends.append(f"({group}:){{0,{room - 2}}}{_IPV4}")
        forms.append(f"{':'.join([group] * before)}::({'|'.join(ends)})")
    return f"({'|'.join(forms)})"


def _uri() -> str:
    def character(further: str) -> str:
        return rf"([\w.~!$&'()*+,;={further}-]|%{_HEX}{{2}})"

    authority = rf"({character(':')}*@)?(\[{_ipv6()}\]|{character('')}*)(:\d*)?"
    path = f"(//{authority}(/{character(':@/')}*)?|/?({character(':@')}{character(':@/')}*)?)"
    return rf"[a-zA-Z][a-zA-Z0-9+.-]*:{path}(\?{character(':@/?')}*)?(#{character(':@/?')}*)?"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_UNANCHORED = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(),
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "12345678"},  # pydantic's
}
FORMAT_PATTERNS = {name: f"^{pattern}$" for name, pattern in _UNANCHORED.items()}
# The standard's other formats. Any further name, such as pydantic's `path`, is only a remark.
FORMATS_WITHOUT_PATTERN = {
    "idn-email",
    "idn-hostname",
    "iri",
    "iri-reference",
    "json-pointer",
    "regex",
    "relative-json-pointer",
    "uri-reference",
    "uri-template",
}
