"""Drives sender.c."""

import select
import subprocess

from support.waiting import WAIT_SECONDS


class ForeignSender:
    def __init__(self, program):
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def do(self, *words):
        self.process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
        self.process.stdin.flush()
        assert select.select([self.process.stdout], [], [], WAIT_SECONDS)[0], "the sender is stuck"
        assert self.process.stdout.readline() == b"ok\n"

    def signal(self, first, last, *chunks):
        self.do("send", first, last, len(chunks), *(word for chunk in chunks for word in chunk))

    def close(self):
        self.process.kill()
        self.process.communicate()
