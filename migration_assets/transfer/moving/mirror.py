"""Loads partitions that map one to one onto the target's. Small ones share their statements."""

import time
from collections.abc import Sequence
from dataclasses import replace

from migration_assets.model.errors import MigrationError, TransientError
from migration_assets.model.fingerprint import EMPTY, Fingerprint, by_partition, total
from migration_assets.model.manifest import Manifest
from migration_assets.model.outcome import Comparison, Imported
from migration_assets.model.partition import Slot, SlotState
from migration_assets.model.plan import Mode
from migration_assets.model.receipt import Feed, Receipt
from migration_assets.targets.base import Claim
from migration_assets.transfer.job import Feeder, Results, TableJob, feed_of
from migration_assets.transfer.moving import publishing
from migration_assets.transfer.moving.checking import Loaded
from migration_assets.transfer.moving.exporting import export, export_one
from migration_assets.transfer.moving.extending import extend, extendable_export
from migration_assets.transfer.moving.losses import refuse_undoing_restore
from migration_assets.transfer.moving.ownership import ForeignRowsError, Ownership
from migration_assets.transfer.moving.regroup import Change, regroup
from migration_assets.transfer.planning.survey import slots_by_partition, target_version


def mirror(job: TableJob, feeders: Sequence[Feeder]) -> Results:
    with job.claim([feeder.partition.id for feeder in feeders]) as claim:
        results = _Batch(job, feeders, claim).run()
    for feeder in feeders:
        if isinstance(results.get(feeder.name), _SharedError):
            del results[feeder.name]
            results |= regroup(job, Change(feeder.partition.id, refresh=[feeder]))
    return results


class _SharedError(MigrationError):
    """The partition also keeps the rows of a listed table that has left the source."""


class _Batch:
    def __init__(self, job: TableJob, feeders: Sequence[Feeder], claim: Claim) -> None:
        self._claim = claim
        self._job, self._plan, self._started = job, job.plan, time.monotonic()
        self._feeders = {feeder.partition.id: feeder for feeder in feeders}
        self._results: Results = {}
        self._ownership = Ownership(job)
        self._slots = job.live.slots(self._feeders)
        self._live = slots_by_partition(self._slots)
        # An empty partition needs no receipt, unless its TTL is what emptied it.
        self._receipts = {
            key: receipt
            for key in self._feeders
            if (self._live[key] or self._plan.target.has_ttl)
            and (receipt := job.receipts.read(key))
        }

    def run(self) -> Results:
        for key in filter(self._is_shared, self._receipts):
            self._fail(key, _SharedError(key))
        self._pass_equal()
        for key in self._open():
            if not self._may_replace(key):
                self._fail(key, ForeignRowsError(self._job, key))
        previous = {key: found for key in self._open() if (found := self._extendable(key))}
        manifests = self._export({key: found.base or found for key, found in previous.items()})
        try:
            self._publish(manifests, *self._load(manifests, previous))
        finally:
            self._discard(manifests)
        return self._results

    def _extendable(self, key: str) -> Manifest | None:
        receipt = self._ownership.ours(self._receipts.get(key))
        return extendable_export(self._job, self._feeders[key], receipt, self._live[key])

    def _export(self, bases: dict[str, Manifest]) -> dict[str, Manifest]:
        manifests = {}
        for key, result in export(
            self._job, [self._feeders[k] for k in self._open()], bases
        ).items():
            if isinstance(result, MigrationError):
                self._fail(key, result)
            else:
                manifests[key] = result
        return manifests

    def _discard(self, manifests: dict[str, Manifest]) -> None:
        """After a failure too, or a partition that keeps failing would pile up exports."""
        done = [m for key, m in manifests.items() if isinstance(self._result(key), Imported)]
        publishing.discard_superseded(self._job, done)
        if failed := [manifest for manifest in manifests.values() if manifest not in done]:
            receipts = (*self._receipts.values(), *self._ownership.intended)
            publishing.discard_superseded(self._job, failed, (f for r in receipts for f in r.feeds))

    def _open(self) -> list[str]:
        return [key for key in self._feeders if self._result(key) is None]

    def _result(self, key: str) -> Imported | MigrationError | None:
        return self._results.get(self._feeders[key].name)

    def _fail(self, key: str, error: MigrationError) -> None:
        self._results[self._feeders[key].name] = error

    def _old_feed(self, key: str) -> Feed | None:
        receipt = self._ownership.ours(self._receipts.get(key))
        feeds = receipt.feeds if receipt else ()
        return next((feed for feed in feeds if feed.name == self._feeders[key].name), None)

    def _is_shared(self, key: str) -> bool:
        settings = self._job.migration.settings
        others = {feed.table for feed in self._receipts[key].feeds} - {self._plan.name}
        target = settings.target_of(self._plan.name)
        return bool(others) and all(
            settings.entry_for(t) and settings.target_of(t) == target for t in others
        )

    def _may_replace(self, key: str) -> bool:
        receipt = self._receipts.get(key)
        if receipt and any(feed.name != self._feeders[key].name for feed in receipt.feeds):
            receipt = None  # some of the rows came from a table that this file does not list
        return self._ownership.may_replace(self._live[key], receipt)

    def _might_be_equal(self, key: str) -> bool:
        partition, plan = self._feeders[key].partition, self._plan
        if not self._live[key] and key not in self._receipts:
            return False
        if self._job.must_reload(self._feeders[key]) and self._may_replace(key):
            return False
        old = self._old_feed(key)
        if (
            partition.has_changed_for_sure
            and old
            and old.source_version != self._feeders[key].version
        ):
            return False
        if (
            plan.where
            or plan.has_ttl
            or plan.source.engine.merges_rows
            or plan.target.engine.merges_rows
        ):
            return True
        return not partition.has_exact_rows or partition.rows <= sum(
            s.rows for s in self._live[key].values()
        )

    def _pass_equal(self) -> None:
        """A new version need not mean new content: merges, no-op mutations and lost records."""
        job, instant = self._job, self._job.instant()
        candidates = [key for key in self._open() if self._might_be_equal(key)]
        if not candidates:
            return
        expected = job.look_at_source(self._plan, candidates, instant)
        shares = job.live.fingerprints(self._plan.fields, candidates, instant=instant)
        found = by_partition(shares)
        for key in candidates:
            comparison = Comparison(expected.get(key, EMPTY), found.get(key, EMPTY))
            if comparison.equal:
                if job.must_export(self._feeders[key]):
                    export_one(job, self._feeders[key])
                self._adopt(key, comparison.found, shares)
                self._succeed(key, comparison, self._live[key], None)

    def _adopt(self, key: str, fingerprint: Fingerprint, shares: dict[Slot, Fingerprint]) -> None:
        """Rows equal to the source's are as good as ours, unless the target may hold more."""
        plan, feeder = self._plan, self._feeders[key]
        if plan.target_may_hold_more and plan.mode is Mode.MIRROR and not self._may_replace(key):
            return
        feed = Feed(
            table=plan.name,
            partition=key,
            partition_by=plan.source.partition_by,
            source_version=feeder.version,
            fingerprint=fingerprint,
            targets=(key,),
        )
        intended = [f for r in self._ownership.intended for f in r.feeds if f.name == feeder.name]
        exported = self._job.exported.get(feeder.name)
        known = [feed_of(plan, exported, {key})] if exported else []
        known += [f for f in reversed(intended) if f.fingerprint == fingerprint]
        if old := next(iter(known), self._old_feed(key)):
            feed = replace(feed, attempt=old.attempt, base=old.base)
        draft = publishing.draft_receipt(self._job, key, [feed], shares)
        publishing.record(self._job, [draft], self._live[key])
        if known:
            self._job.exports(plan.name).discard_before({key: feed.attempt}, [feed.base])

    def _load(
        self, manifests: dict[str, Manifest], previous: dict[str, Manifest]
    ) -> tuple[dict[Slot, Fingerprint], dict[str, Comparison]]:
        """Fills the scratch table. Returns what it holds, and the comparisons that passed."""
        staged: dict[Slot, Fingerprint] = {}
        comparisons: dict[str, Comparison] = {}
        for key in manifests.keys() & previous.keys():
            if slots := extend(
                self._job, self._claim, manifests[key], previous[key], self._receipts[key]
            ):
                staged |= slots
                comparisons[key] = Comparison(manifests[key].fingerprint, total(slots.values()))
        whole = {key: manifest for key, manifest in manifests.items() if key not in comparisons}
        if not whole:
            return staged, comparisons
        scratch = self._claim.another_scratch() if comparisons else self._claim.scratch
        loaded = Loaded(self._job, self._plan, scratch, list(whole.values()))
        if strays := {slot.partition for slot in loaded.slots} - whole.keys():
            if len(whole) == 1:  # a damaged or swapped file is the likelier cause
                loaded.check_whole(*whole.values())
            raise MigrationError(
                f"The target puts these rows in partition {min(strays)}, though its key reads like "
                "the source's. Give the table a `partition_by` that names its time zone."
            )
        for key, manifest in whole.items():
            try:
                comparisons[key] = loaded.check_partition(manifest)
            except MigrationError as error:
                self._fail(key, error)
        if scratch is not self._claim.scratch:
            self._claim.scratch.absorb(scratch)
        return staged | loaded.slots, comparisons

    def _publish(
        self,
        manifests: dict[str, Manifest],
        staged: dict[Slot, Fingerprint],
        comparisons: dict[str, Comparison],
    ) -> None:
        job, drafts = self._job, list[Receipt]()
        for key in comparisons:
            feed = feed_of(self._plan, manifests[key], {key})
            try:
                refuse_undoing_restore(job, self._old_feed(key), feed)
            except TransientError:
                raise
            except MigrationError as error:
                self._fail(key, error)
            else:
                drafts.append(publishing.draft_receipt(job, key, [feed], staged))
        rewritten = [draft for draft in drafts if not self._is_published(draft)]
        publishing.record(job, [draft for draft in drafts if draft not in rewritten], self._slots)
        published = publishing.publish(job, self._claim, rewritten, self._slots, self._receipts)
        live = slots_by_partition(published.slots)
        for draft in drafts:
            key = draft.partition
            if key in published.refused:
                self._fail(key, published.refused[key])
                continue
            self._succeed(
                key,
                comparisons[key],
                (live if draft in rewritten else self._live)[key],
                manifests[key],
            )

    def _is_published(self, draft: Receipt) -> bool:
        """Some partitions turn out to be unchanged only once they are loaded."""
        if self._job.must_reload(self._feeders[draft.partition]):
            return False
        old = self._receipts.get(draft.partition)
        if not old or old.fingerprint != draft.fingerprint or not self._live[draft.partition]:
            return False
        found = self._job.live.fingerprints(self._plan.fields, [draft.partition])
        return {s.shard: f for s, f in found.items()} == {
            n: s.fingerprint for n, s in draft.shares.items()
        }

    def _succeed(
        self,
        key: str,
        comparison: Comparison,
        live: dict[Slot, SlotState],
        manifest: Manifest | None,
    ) -> None:
        feeder = self._feeders[key]
        seconds = (time.monotonic() - self._started) / len(self._feeders)
        self._results[feeder.name] = Imported(
            self._plan,
            feeder.partition,
            feeder.version,
            target_version(self._plan, live),
            comparison,
            seconds,
            manifest,
        )
