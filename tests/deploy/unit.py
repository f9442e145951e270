"""What the systemd unit sets and allows."""

import re

from deploy.programs import ROOT, run

UNIT = (ROOT / "deploy/kvxferd.service").read_text()
SETTINGS = dict(re.findall(r"^(\w+)=(.*)$", UNIT, re.M))


def allowed_calls():
    listing = run("systemd-analyze", "syscall-filter").stdout
    groups = {
        words[0]: words[1:]
        for block in listing.split("\n\n")
        if (words := re.sub(r"#.*", "", block).split())
    }

    def calls(name):
        return {call for each in groups[name] for call in calls(each)} if name[0] == "@" else {name}

    return calls(SETTINGS["SystemCallFilter"])
