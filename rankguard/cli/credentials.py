"""`rankguard credentials`: what a gRPC client of the user's own needs in order to call a controller."""

import json

from rankguard.proto.security.keys import NAME, derive_keys
from rankguard.proto.security.token import authorization, load_token

HELP = "print what a gRPC client of your own needs to call a job's controller, as JSON; keep it as secret as the token"


def run() -> int:
    keys = derive_keys(load_token())
    header, value = authorization(keys.call_key)
    print(json.dumps({"root_certificate": keys.controller.authority, "server_name": NAME, header: value}, indent=2))
    return 0
