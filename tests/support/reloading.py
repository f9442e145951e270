import signal

import yaml

from support.waiting import eventually


def reloader(daemon):
    """Returns a function that changes keys of the file as it was, and gives the outcome's line."""
    path = daemon.log_path.with_suffix(".yaml")
    config = yaml.safe_load(path.read_text())

    def outcomes():
        return [line for line in daemon.log() if line["message"].endswith(" config")]

    def reload(text=None, **changes):
        path.write_text(yaml.safe_dump(config | changes) if text is None else text)
        before = len(outcomes())
        daemon.process.send_signal(signal.SIGHUP)
        return eventually(lambda: outcomes()[before:])[0]

    return reload
