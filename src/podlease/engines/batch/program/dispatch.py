"""Keeps the model server busy until every row has an answer or an error."""

import asyncio
import functools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from podlease.engines.batch.program import answers
from podlease.engines.batch.program.answers import FAILED, RETRY, DeadlyRowError, Outcome
from podlease.engines.batch.program.checkpoint import Checkpoint
from podlease.engines.batch.program.lineup import Lineup
from podlease.engines.batch.program.model_server import Window
from podlease.engines.batch.program.order import Order, Row
from podlease.engines.batch.program.questions import Questions
from podlease.engines.batch.program.share import SharedRows
from podlease.engines.batch.program.source import Kind
from podlease.engines.batch.program.suspects import Search, SuspectFile
from podlease.engines.runtime.contract import EngineError, say
from podlease.engines.runtime.model_client import CallError, ModelClient, ServerDiedError, cached_tokens

SHORTEST_PART_SECONDS = 1.0
LONGEST_PART_SECONDS = 30.0
# If the server fails this many new rows one after another, the fault is its own and not theirs.
FAILURES_ON_END = 100
# For each row in flight, this many may be read ahead and held for their leaders.
_HELD_PER_SLOT = 4
# Between so many new requests, those already made get their turn to go out.
_BURST = 32

Reply = dict[str, Any] | CallError


class Dispatcher:
    """Sends the unanswered rows to the model, several at once, and records each outcome in the checkpoint."""

    def __init__(
        self,
        client: ModelClient,
        questions: Questions,
        order: Order,
        checkpoint: Checkpoint,
        suspects: SuspectFile,
        window: Window,
        *,
        kind: Kind,
        parse: bool,
    ) -> None:
        self._client, self._questions, self._order, self._checkpoint = client, questions, order, checkpoint
        self._window, self._kind, self._parse = window, kind, parse
        self._failures_on_end, self._furthest_served = 0, -1
        self._suspects = suspects
        self._search = Search(client, suspects, self._ask, self._blame)
        # These rows were in flight when the server died. No other is sent until they are settled.
        self._cut_off: list[Row] = []
        self._any_answered = checkpoint.recorded > checkpoint.count(FAILED)
        self._in_flight = 0
        self._changed = asyncio.Event()

    async def ask_all(self, share: SharedRows | None = None) -> None:
        """Ask the rows that have no answer; then, once more, those that failed for the server's reasons.

        With a `share`, only its rows are asked.
        """
        states, places = self._checkpoint.states, range(self._order.total)
        if earlier := self._suspects.read():
            self._cut_off = list(
                self._order.rows(places, lambda index: index in earlier and not states[index])
            )
        await self._sweep(share or self._order.rows(places, lambda index: not states[index]), share)
        own_rows = share.begun_rows if share else functools.partial(self._order.rows, places)
        failed_rows = functools.partial(own_rows, lambda index: bool(states[index] & RETRY))
        if self._checkpoint.count(RETRY) and (again := sum(1 + row.twins for row in failed_rows())):
            say(f"Asking again the {again:,} rows that failed for the server's reasons.")
            await self._sweep(failed_rows())

    async def _sweep(self, rows: Iterator[Row], share: SharedRows | None = None) -> None:
        lineup = Lineup(rows, asyncio.get_running_loop().time, self._window.cache_bytes)
        try:
            async with asyncio.TaskGroup() as tasks:
                beside = [self._save_by_time(), self._window.follow(self._changed.set)]
                if share:
                    beside.append(share.follow(self._changed.set))
                helpers = [tasks.create_task(each) for each in beside]
                await self._ask_rows(lineup)
                while share and await self._has_grown(share):
                    await self._ask_rows(lineup)
                for helper in helpers:
                    helper.cancel()
        except* (EngineError, OSError) as errors:
            first: BaseException = errors
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        finally:
            self._checkpoint.save()

    async def _has_grown(self, share: SharedRows) -> bool:
        self._checkpoint.save()
        return await share.wait_for_more()

    async def _ask_rows(self, lineup: Lineup) -> None:
        while True:
            if self._cut_off:
                suspects, self._cut_off = sorted(self._cut_off, key=lambda row: row.place), []
                say(f"The model server died with {len(suspects):,} rows in flight. Looking for the cause.")
                await self._search.settle(suspects)
                # The rows are chosen by their saved state, and those just settled must not be asked again.
                self._checkpoint.save()
            await self._keep_window_full(lineup)
            if not self._cut_off:
                return

    async def _keep_window_full(self, lineup: Lineup) -> None:
        """Sends rows until there are no more or the server dies, and waits for those in flight."""
        async with asyncio.TaskGroup() as tasks:
            sent = 0
            while not self._cut_off:
                has_room = self._in_flight < self._window.size
                if has_room and (row := lineup.take(_HELD_PER_SLOT * self._window.size)):
                    self._in_flight += 1
                    tasks.create_task(self._work(row, lineup))
                    sent += 1
                    if sent % _BURST == 0:
                        await asyncio.sleep(0)
                elif not self._in_flight:
                    return
                else:
                    self._changed.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(lineup.next_release if has_room else None):
                            await self._changed.wait()

    async def _save_by_time(self) -> None:
        """Saves often at first, when a user is watching, and seldom later, so that a long job has few parts."""
        now = asyncio.get_running_loop().time
        started = now()
        while True:
            pause = (now() - started) / 20
            await asyncio.sleep(min(max(pause, SHORTEST_PART_SECONDS), LONGEST_PART_SECONDS))
            self._checkpoint.save()

    async def _work(self, row: Row, lineup: Lineup) -> None:
        try:
            await self._ask(row)
        except ServerDiedError:
            self._cut_off.append(row)
        self._in_flight -= 1
        lineup.release(row)
        self._changed.set()

    async def _ask(self, row: Row) -> None:
        reply: Reply
        try:
            reply = await self._client.post(*self._questions.of_line(self._kind, json.loads(row.line)))
        except CallError as error:
            reply = error
        self._record(row, reply)

    def _blame(self, row: Row) -> None:
        if self._kind == "openai":
            name = f"request {json.loads(row.line)['custom_id']!r}"
        else:
            name = f"row with index {row.index}"
        say(f"The {name} kills the model server, and is recorded as failed.")
        self._record(row, DeadlyRowError(proven=self._any_answered))
        self._checkpoint.save()

    def _record(self, row: Row, reply: Reply) -> None:
        new, outcome = not self._checkpoint.states[row.index], self._outcome(row.index, row.line, reply)
        cached = 0 if isinstance(reply, CallError) else cached_tokens(reply)
        self._checkpoint.add(row.index, outcome, cached_tokens=cached)
        for index, line in self._order.twins(row):
            self._checkpoint.add(index, self._outcome(index, line, reply), reused=True)
        self._any_answered |= not outcome.state & FAILED
        # Failures are counted in the order of sending: they take longest, so scattered ones come back in a bunch.
        if new and row.place > self._furthest_served:
            if outcome.state & RETRY:
                self._failures_on_end += 1
            else:
                self._failures_on_end, self._furthest_served = 0, row.place
        if self._failures_on_end >= FAILURES_ON_END:
            raise EngineError(
                f"the model server failed {FAILURES_ON_END} rows on end, so no more were asked. "
                f"--resume goes on from here. The last error: {outcome.fields['error']}"
            )

    def _outcome(self, index: int, line: bytes, reply: Reply) -> Outcome:
        if self._kind == "openai":
            custom_id = json.loads(line)["custom_id"]
            if isinstance(reply, CallError):
                return answers.request_failed(index, custom_id, reply)
            return answers.request_answered(index, custom_id, reply)
        if isinstance(reply, CallError):
            return answers.row_failed(reply)
        try:
            return answers.row_answered(reply, parse=self._parse)
        except CallError as error:
            return answers.row_failed(error)
