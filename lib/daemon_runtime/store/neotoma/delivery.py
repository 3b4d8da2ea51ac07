"""Delivers a batch of records, and tells a record that Neotoma will never take from a Neotoma that takes none."""

import random
from collections.abc import Sequence

from daemon_runtime.base.errors import StoreUnavailable
from daemon_runtime.store.neotoma.client import ATTEMPTS, Client, NeotomaError
from daemon_runtime.store.protocol import RECORD, Record

# A server's fault or a firewall's may hang on one record's content, or on nothing that was sent.
_AMBIGUOUS = (403, 500)
_MOST_PROBES = 3


def _blames_content(error: NeotomaError) -> bool:
    return error.status == 413 or (error.status in (400, 422) and bool(error.code))


class Delivery:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.refused: dict[str, str] = {}
        self._control: Record | None = None
        """A record that the store took by itself. Sending it again writes nothing, and shows that the store works."""

    def _send(self, records: Sequence[Record], attempts: int) -> None:
        entities = [{**record, "entity_type": RECORD} for record in records]
        written = self._client.store(entities, throttle=True, attempts=attempts)
        is_guessed = any(entity.identity_basis not in ("schema_rule", None) for entity in written)
        if is_guessed or len({it.entity_id for it in written}) < len({it["call_id"].lower() for it in records}):
            raise StoreUnavailable(f"{self._client.url} merges calls into one entity; run `grantgate schema register`")

    def deliver(self, records: list[Record], attempts: int = 1) -> None:
        while records:
            try:
                return self._send(records, attempts)
            except NeotomaError as error:
                refused = {at: why for at, why in error.refused.items() if 0 <= at < len(records)}
                if not refused:
                    return self._bisect(records, error)
                self.refused |= {records[at]["call_id"]: why for at, why in refused.items()}
                records = [record for at, record in enumerate(records) if at not in refused]
        return None

    def _bisect(self, records: list[Record], error: NeotomaError) -> None:
        """Halves a failed batch until the records at fault are alone."""
        if not _blames_content(error):
            if error.status not in _AMBIGUOUS:
                raise error
            if self._control is None:
                self._control = self._find_control(records, error)
                return self.deliver([record for record in records if record is not self._control])
        if len(records) > 1:
            self.deliver(records[: len(records) // 2])
            self.deliver(records[len(records) // 2 :])
        elif _blames_content(error) or self._fails_alone(records[0]):
            self.refused[records[0]["call_id"]] = str(error)
        return None

    def _find_control(self, records: list[Record], error: NeotomaError) -> Record:
        """Without one this counts as an outage, and all the records wait."""
        if len(records) > 1:
            for record in [records[-1], *random.sample(records[:-1], min(_MOST_PROBES, len(records)) - 1)]:
                if self._is_taken(record, 1):
                    return record
        raise error

    def _fails_alone(self, record: Record) -> bool:
        if self._is_taken(record, ATTEMPTS):
            return False
        assert self._control is not None
        self._send([self._control], 1)
        return not self._is_taken(record, 1)

    def _is_taken(self, record: Record, attempts: int) -> bool:
        try:
            self._send([record], attempts)
        except NeotomaError as error:
            if error.status not in _AMBIGUOUS and not _blames_content(error):
                raise
            return False
        return True
