"""Writes a capture's settings as the command that would start it again."""

import json
import shlex

from speccache.capturing.settings import CaptureSettings

_REPEATED = ("data", "url")


def command_line(settings: CaptureSettings) -> str:
    words = ["speccache", "capture"]
    for name, value in settings.model_dump(mode="json", exclude_unset=True).items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, dict):
            for key, option in value.items():
                # An engine's option may be a secret if it is text.
                is_shown = name != "engine_options" or isinstance(option, int | float)
                words += [flag[:-1], f"{key}={json.dumps(option) if is_shown else '...'}"]
        elif name in _REPEATED:
            words += [word for item in value for word in (flag, item)]
        elif isinstance(value, list):
            words += [f"{flag}={','.join(map(str, value))}"] if value else []
        elif isinstance(value, bool):
            words += [flag] if value else []
        elif value is not None:
            words += [flag, str(value)]
    return shlex.join(words)
