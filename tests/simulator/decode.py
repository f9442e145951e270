"""A rank that receives, and checks every byte that it is told has come."""

from simulator.rank import Rank, Transfer


class Receive(Transfer):
    @property
    def target(self):
        return self.blocks.where[self.request.have :]

    def check(self, layers):
        request, memory = self.request, self.rank.memory
        computed = max(request.have, min(request.loaded, request.wanted))
        problem = memory.problem(self.blocks, computed, request.wanted, layers, request.prompt)
        if problem is None and request.have < computed:
            prompts = memory.prompts_in(self.blocks, request.have, computed, layers)
            problem = None if prompts <= request.family.prompts else "wrong bytes"
        assert problem is None, f"{self.rank.name} was given {problem} for {request}"

    def witness(self, daemon):
        self.request.asked_at = min(self.request.asked_at, daemon.process.time())

    def on_end(self):
        self.rank.free_id(self.request.id)


class DecodeRank(Rank):
    def _begin(self, receive):
        request = receive.request
        receive.blocks = self.memory.take(request.wanted, self._world.rng)
        handle = self.engine.receive(
            request.id,
            source=request.sources,
            blocks=receive.blocks.table,
            tokens=request.wanted,
            have=request.have,
            tag=request.tag,
            timeout=request.timeouts.get("receive"),
            sender_timeout=request.sender_timeout,
        )
        self.opened(receive, handle)
