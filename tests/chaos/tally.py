"""What a run has done and found."""

import re
from collections import Counter


class Tally:
    def __init__(self):
        self.faults = Counter()  # by kind
        self.verified = Counter()  # requests whose KV was right on every receiving rank
        self.violations = []
        self._failures = Counter()
        self._details = Counter()

    def ended(self, reason, detail):
        if reason is not None:
            self._failures[reason] += 1
            self._details[f"{reason}: {re.sub(r'[0-9][0-9.:]*', 'N', detail)}"] += 1

    def violation(self, text):
        self.violations.append(text)
        print(f"VIOLATION {text}", flush=True)

    def progress(self):
        return f"{self.faults.total()} faults, {self.verified.total()} verified transfers"

    def summary(self, details):
        lines = [f"{count:7} {text}" for text, count in self._details.most_common() if details]
        counts = {"Faults": self.faults, "Verified": self.verified, "Failed calls": self._failures}
        for title, counter in counts.items():
            lines.append(f"{title}: " + ", ".join(f"{n} {k}" for k, n in counter.most_common()))
        return "\n".join([*lines, f"{self.progress()}, {len(self.violations)} violations"])
