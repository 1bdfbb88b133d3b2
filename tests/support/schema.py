"""docs/report.schema.json, made stricter: a field that it does not describe is an error too."""

import json

from jsonschema import Draft202012Validator

from support.environment import REPO

_SCHEMA = json.loads((REPO / "docs/report.schema.json").read_text())
Draft202012Validator.check_schema(_SCHEMA)
for _object in (_SCHEMA, *_SCHEMA["$defs"].values()):
    _object["additionalProperties"] = False

check_report = Draft202012Validator(_SCHEMA).validate
check_sandbox = Draft202012Validator(
    {"$defs": _SCHEMA["$defs"], "$ref": "#/$defs/sandbox"}
).validate
