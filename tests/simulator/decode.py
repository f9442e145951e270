"""A rank that receives, and checks every byte that it is told has come."""

from kvxferd._core import messages
from simulator.rank import Rank


class DecodeRank(Rank):
    def _tokens(self, transfer):
        return transfer.request.wanted

    def _begin(self, transfer):
        request = transfer.request
        call = (request.id, request.sources, transfer.table, request.wanted, request.have)
        timeout = request.timeouts.get("receive")
        self.post(messages.Receive(transfer.handle, transfer.cell, *call, request.tag, timeout))

    def _allow_writes(self):
        for transfer in self.open.values():
            self.memory.allow(transfer.where[transfer.request.have :])
            if self.memory.board.complete(transfer.cell):  # as a waiter is woken by the board
                self._world.clock.after(self._world.lag(), self._poll, transfer)

    def _finish(self, transfer):
        layers = range(self.memory.party.layer_count)
        if transfer.failure is None:
            self._check(transfer, slice(None))
            return
        for layer in layers:
            if self.memory.board.has_layer(transfer.cell, layer):
                self._check(transfer, layer)

    def _check(self, transfer, layers):
        request = transfer.request
        where = transfer.where[request.have :]
        problem = self.memory.problem(where, request.have, layers, request.prompt)
        assert problem is None, f"{self.name} was given {problem} for {request}"
