"""From the files that still lack a replacement to orders for the ranks, and back."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from speccache.errors import DamagedFileError, PreflightError
from speccache.format import paths
from speccache.format.documents import HeadDocument, PlanSummary, seal
from speccache.reading import folder
from speccache.repairing.damage_report import DamageReport
from speccache.repairing.expected_contents import ATTACHMENTS
from speccache.repairing.recapture import RecapturePlan, open_work_directory, prepare_from_shard
from speccache.repairing.replacing import FileReplacer, Quarantine, Replacement
from speccache.repairing.settings import find_settings, was_captured
from speccache.reporting import format_bytes
from speccache.storage import Store

_HEAD_FILES = (paths.WEIGHTS, paths.HEAD)


@dataclass(frozen=True)
class RecapturePlanner:
    survey: DamageReport
    mender: FileReplacer
    attic: Quarantine

    def collect(self, *, any_values: bool) -> None:
        """Take what has been captured again, by this run or by one that was interrupted."""
        for plan, there, path in list(self._assignments()):
            workshop = open_work_directory(self.survey.outline.store, plan.id)
            offer = Replacement(workshop, there, "captured again")
            if self._is_sound(path, offer) and (any_values or self.mender.is_original(path, offer)):
                self.mender.accept(path, offer)

    def unobtainable(self) -> list[str]:
        obtainable = {path for _, _, path in self._assignments()}
        return [path for path in self.mender.wanted if path not in obtainable]

    def place_orders(self) -> list[RecapturePlan]:
        """Make each plan's workshop ready for the ranks."""
        self._require_room()
        by_plan: dict[str, dict[str, str]] = {}
        for plan, there, path in self._assignments():
            by_plan.setdefault(plan.id, {})[there] = path
        return [self._order(plan_id, wanted) for plan_id, wanted in by_plan.items()]

    def _assignments(self) -> Iterator[tuple[PlanSummary, str, str]]:
        """Yield the plan that can give each wanted file, its path there, and its path here."""
        outline = self.survey.outline
        plans = {plan.id: plan for plan in outline.plans.values() if was_captured(plan)}
        documents = {outline.plan_path(plan_id): plan for plan_id, plan in plans.items()}
        slots = [outline.slots[path] for path in self.mender.wanted if path in outline.slots]
        busy = [plans[slot.plan] for slot in slots if slot.plan in plans]
        for path in self.mender.wanted:
            if (slot := outline.slots.get(path)) and slot.plan in plans:
                yield plans[slot.plan], paths.shard(slot.number), path
            elif path in documents:
                yield documents[path], paths.PLAN, path
            elif plans and path in (*_HEAD_FILES, *ATTACHMENTS):
                yield [*busy, *plans.values()][0], path, path

    def _order(self, plan_id: str, wanted: dict[str, str]) -> RecapturePlan:
        outline = self.survey.outline
        workshop = open_work_directory(outline.store, plan_id)
        workshop.remove_tree(paths.PREPARED)
        head = any(path in wanted for path in _HEAD_FILES)
        # What is there was passed over by `collect`: it has other values, or is damaged too.
        for there in {*wanted, *_HEAD_FILES * head, *ATTACHMENTS} - {paths.PLAN}:
            self.attic.keep(f"{paths.REPAIR}/{plan_id}/{there}")
        slots = [outline.slots[path] for path in wanted.values() if path in outline.slots]
        has_prompts = False
        if plan := self.mender.plan(plan_id):
            workshop.overwrite(paths.PLAN, seal(plan))
            has_prompts = all(prepare_from_shard(self.survey, s, plan, workshop) for s in slots)
        else:
            self.attic.keep(f"{paths.REPAIR}/{plan_id}/{paths.PLAN}")
        summary = outline.plans[plan_id]
        return RecapturePlan(
            plan=PlanSummary(id=plan_id, identity=summary.identity, origin=summary.origin),
            tokenizer=outline.contents.tokenizer,
            # The rejects of a few shards are no sample of the whole, and the digest checks them.
            settings=find_settings(outline, plan or summary) | {"max_reject_rate": 1},
            shards=[slot.number for slot in slots],
            head=head,
            documents=any(path in wanted for path in ATTACHMENTS),
            needs_data=not has_prompts or paths.TOKENIZER in wanted,
        )

    def _is_sound(self, path: str, offer: Replacement) -> bool:
        if slot := self.survey.outline.slots.get(path):
            return not self.survey.shard_fault(offer.store, offer.path, slot)
        with contextlib.suppress(DamagedFileError):
            if path in _HEAD_FILES:
                weights = folder.read_document(offer.store, paths.HEAD, HeadDocument).weights
                folder.verify_file(offer.store, weights)
            return offer.store.exists(offer.path)
        return False

    def _require_room(self) -> None:
        outline = self.survey.outline
        store: Store = outline.store
        sizes = outline.manifest.sizes() if outline.manifest else {}
        needed, free = sum(sizes.get(path, 0) for path in self.mender.wanted), store.free_bytes()
        if free is not None and needed > free:
            raise PreflightError(
                f"The repair needs {format_bytes(needed)} beside the damaged files, and "
                f"{store.name} has {format_bytes(free)} free. Make room, or move the damaged "
                "files elsewhere."
            )
