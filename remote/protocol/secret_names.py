"""Which environment variables look like secrets."""

import re

_SECRET_NAME = re.compile(
    rb"(?i)SECRET|PASSW|PASSPHRASE|CREDENTIAL|(TOKEN|APIKEY|ACCESSKEY)(?![A-Z])"
    rb"|(?<![A-Z])(KEYS?|PASS|PWD|PAT|AUTH|AUTHORIZATION|BEARER|COOKIES?|PRIVATE|DSN|WEBHOOK)(?![A-Z])"
)
_SECRET_VALUE = re.compile(rb"://[^/@\s]*:[^/@\s]+@|PRIVATE KEY-----")


def looks_secret(name: bytes, value: bytes) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))
