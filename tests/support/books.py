"""A ledger driven directly, with a clock that the test sets."""

from ledger.ledger import Ledger
from ledger.openings import Attempt, Draft
from ledger.outcomes import Ending, Tariff, conclude
from ledger.planning import Demand
from ledger.positions import Claim
from ledger.pricing.book import PriceBook
from ledger.records import Budget
from ledger.stores import open_store
from ledger.usage import Reading, Usage
from ledger.waiting import Presence

#: A token of input costs 1,000 nano-dollars, and one of output 10,000.
PRICES = PriceBook({"m": {"input": 1, "output": 10}})
INPUT_TOKENS = 100


class PlainOffer:
    api, model = "chat", "m"

    def __init__(self, cap):
        self.cap = cap

    def demand(self, steering):
        quote = PRICES.card("openai", "m").quote(INPUT_TOKENS)
        return Demand("openai", "m", INPUT_TOKENS, "bytes", self.cap, None, quote, 600)

    def draft(self, steering, cap):
        return Draft(Budget(), {"max_tokens": self.cap}, {"max_tokens": cap})


class Books:
    """One process's view of a ledger. `clock` is a list that holds the time."""

    def __init__(self, store_config, directory, policy, clock):
        self.clock = clock
        name = store_config.get("name", "threebooks")
        store = open_store(
            store_config.get("url"),
            directory,
            name=name,
            timeout_seconds=30,
            clock=lambda: clock[0],
        )
        self.ledger = Ledger(store, policy, directory)

    async def ask(self, task, cap, ceiling=None):
        claim, attempt = Claim(task, ceiling=ceiling), Attempt("request", Presence())
        return (await self.ledger.admission.admit(claim, PlainOffer(cap), attempt)).call

    def outcome(self, call, output_tokens=None, sent=True):
        """With a count, a receipt; without, a call that broke off or was never sent."""
        ending = Ending(sent=sent, broken="error")
        if output_tokens is not None:
            usage = Usage(INPUT_TOKENS, output_tokens, reasoning_tokens=0)
            ending = Ending(200, Reading(usage=usage, final=True, stop="complete"))
        return conclude(call.opening, ending, Tariff(PRICES), self.clock[0])

    async def settle(self, call, output_tokens):
        return (await self.ledger.books.close(call, self.outcome(call, output_tokens)))[0]
