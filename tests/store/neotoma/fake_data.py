"""The fake Neotoma's entities and schemas: how it names, merges, filters and pages them, and whom it admits."""

import copy
import hashlib
import json
import operator
import time

from daemon_runtime.base.timestamps import format_time

_OPS = {"store", "store_structured", "create_relationship", "correct", "retrieve"}
_COMPARISONS = {"eq": operator.eq, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}
_COMPARISONS["in"] = lambda value, values: value in values
_GRANT_TEXT = ("label", "status", "match_sub", "match_iss", "match_thumbprint", "notes")
_GRANT = {
    "fields": {"capabilities": {"type": "array", "required": True}}
    | {name: {"type": "string", "required": name in ("label", "status")} for name in _GRANT_TEXT},
    "canonical_name_fields": [
        {"composite": names} for names in (["match_thumbprint"], ["match_sub", "match_iss"], ["match_sub"])
    ],
}


class Refusal(Exception):
    def __init__(self, status, code, **details):
        self.status = status
        self.body = {"error": {"code": code, "message": "refused", **details}} if details else {"error_code": code}


class Data:
    def __init__(self):
        self.entities = {}
        self.versions = {}
        self.active = {}
        self.refuses = lambda fields: False
        """Says which entities cannot be named."""
        self.states = []
        """Each snapshot that an entity has had, in order."""
        self._clock = 0.0
        self.register("agent_grant", _GRANT)

    def announce(self, entity_type):
        raise NotImplementedError

    def register(self, entity_type, definition, version="1.0.0"):
        body = {"entity_type": entity_type, "schema_version": version, "schema_definition": definition}
        self.register_schema(body | {"reducer_config": {"merge_policies": {}}, "activate": True})

    def register_schema(self, body):
        if "merge_policies" not in body["reducer_config"]:
            raise Refusal(400, "SCHEMA_VALIDATION_FAILED")
        # A version keeps its first definition, and activating an older one rolls the type back.
        kept = self.versions.setdefault((body["entity_type"], body["schema_version"]), copy.deepcopy(body))
        if body.get("activate"):
            self.active[body["entity_type"]] = kept
        return {"success": True, "schema": body}

    def get_schema(self, entity_type, body):
        if not (schema := self.active.get(entity_type) or self.active.get(entity_type.lower())):
            raise Refusal(404, "RESOURCE_NOT_FOUND")
        return schema

    def update_schema(self, body):
        if body["entity_type"] not in self.active:
            raise Refusal(500, "DB_QUERY_FAILED")
        schema = copy.deepcopy(self.active[body["entity_type"]])
        major, minor = schema["schema_version"].split(".")[:2]
        schema["schema_version"] = f"{major}.{int(minor) + 1}.0"
        for added in body["fields_to_add"]:
            schema["schema_definition"]["fields"].setdefault(added["field_name"], {"type": added["field_type"]})
        return self.register_schema(schema)

    def _name(self, entity_type, fields):
        rules = self.active.get(entity_type, {}).get("schema_definition", {}).get("canonical_name_fields", [])
        if rules and all(isinstance(rule, str) for rule in rules):
            rules = [{"composite": rules}]
        for names in ([rule] if isinstance(rule, str) else rule["composite"] for rule in rules):
            if all(fields.get(name) for name in names):
                return f"{entity_type}:{'|'.join(fields[name] for name in names)}", "schema_rule"
        guess = next((fields[name] for name in sorted(fields) if isinstance(fields[name], str)), None)
        return guess, "heuristic_fallback"

    def resolve(self, entities):
        """If one has no name, none is written, and the others stay behind as empty shells."""
        resolved, issues = [], []
        for index, fields in enumerate(map(dict, entities)):
            entity_type = fields.pop("entity_type")
            fields.pop("intent", None)
            if target := fields.pop("target_id", None):
                resolved.append((target, "target_id", fields))
                continue
            name, basis = self._name(entity_type, fields)
            if name is None or self.refuses(fields):
                issues.append({"observation_index": index, "message": "Cannot derive canonical_name"})
                continue
            entity_id = "ent_" + hashlib.sha256(f"{entity_type}:{name.lower()}".encode()).hexdigest()[:24]
            shell = {"entity_id": entity_id, "entity_type": entity_type, "canonical_name": name, "snapshot": {}}
            self.entities.setdefault(entity_id, {"row": shell, "observations": {}, "hidden": False, "restored": False})
            resolved.append((entity_id, basis, fields))
        if issues:
            raise Refusal(400, "ERR_STORE_RESOLUTION_FAILED", issues=issues)
        return resolved

    def observe(self, entity_id, fields, source):
        """The same fields from the same source are ignored, whatever came between."""
        entity = self.entities[entity_id]
        row, key = entity["row"], (source, json.dumps(fields))
        if key in entity["observations"]:
            return
        self._clock = max(self._clock + 1e-5, time.time())
        fields = json.loads(key[1], parse_int=lambda digits: int(float(digits)))
        row["last_observation_at"] = at = format_time(self._clock)
        entity["observations"][key] = {"entity_type": row["entity_type"], "fields": fields, "observed_at": at}
        merged = {name: value for it in entity["observations"].values() for name, value in it["fields"].items()}
        declared = self.active.get(row["entity_type"], {}).get("schema_definition", {}).get("fields", merged)
        row["snapshot"] = {name: value for name, value in merged.items() if name in declared and value is not None}
        self.states.append(row["snapshot"])
        self.announce(row["entity_type"])

    def get(self, entity_id, body=None):
        if entity_id not in self.entities or self.entities[entity_id]["hidden"]:
            raise Refusal(404, "RESOURCE_NOT_FOUND")
        return self.entities[entity_id]["row"]

    def batch_correct(self, entity_id, body):
        self.get(entity_id)
        for change in sorted(body["changes"], key=lambda change: change["field"]):
            self.observe(entity_id, {change["field"]: change["value"]}, body.get("idempotency_prefix"))
        return {"success": True, "status": "applied"}

    def hide(self, entity_id, hidden):
        """A restoration outranks every later deletion."""
        entity = self.entities[entity_id]
        entity["restored"] |= not hidden
        entity["hidden"] = not entity["restored"]
        self.announce(entity["row"]["entity_type"])
        return {"success": True}

    def list_observations(self, entity_id, body):
        if entity_id not in self.entities:
            raise Refusal(404, "RESOURCE_NOT_FOUND")
        found = list(self.entities[entity_id]["observations"].values())[::-1]
        offset = int(body.get("offset", 0))
        return {"observations": found[offset : offset + int(body.get("limit", 100))], "total": len(found)}

    def _rows(self, entity_type):
        rows = (entity["row"] for entity in self.entities.values() if not entity["hidden"])
        return sorted((row for row in rows if row["entity_type"] == entity_type), key=lambda row: row["entity_id"])

    def snapshots(self, entity_type):
        return [row["snapshot"] for row in self._rows(entity_type) if row["snapshot"]]

    def query(self, body):
        limit, offset, filters = body.get("limit", 100), body.get("offset", 0), body.get("snapshot_filters", {})
        sort_by = body.get("sort_by", "entity_id")
        if limit > 500 or offset > 2000 or ("cursor" in body and (filters or offset or sort_by != "entity_id")):
            raise Refusal(400, "VALIDATION_INVALID_FORMAT")
        rows = [
            row
            for row in self._rows(body["entity_type"])
            if all(
                name in row["snapshot"] and _COMPARISONS[rule["op"]](str(row["snapshot"][name]), rule["value"])
                for name, rule in filters.items()
            )
        ]
        total = len(rows)
        field = sort_by.removeprefix("snapshot.")
        rows.sort(
            key=lambda row: str((row if field == sort_by else row["snapshot"]).get(field, "")),
            reverse=body.get("sort_order") == "desc",
        )
        page = [row for row in rows if row["entity_id"] > body.get("cursor", "")][offset : offset + limit]
        has_cursor = len(page) == limit and sort_by == "entity_id"
        return {"entities": page, "total": total, **({"next_cursor": page[-1]["entity_id"]} if has_cursor else {})}

    @staticmethod
    def is_well_formed(grant):
        entries = grant.get("capabilities", [])
        is_list = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
        return bool(
            grant.get("label") and is_list and all(it["op"] in _OPS and it.get("entity_types") for it in entries)
        )

    def admits(self, sub=None, thumbprint=None, grants=None):
        return any(
            grant.get("status") == "active"
            and self.is_well_formed(grant)
            and (
                (sub and grant.get("match_sub") == sub) or (thumbprint and grant.get("match_thumbprint") == thumbprint)
            )
            for grant in (self.snapshots("agent_grant") if grants is None else grants)
        )

    def revoke(self, entity_id, body):
        if not self.is_well_formed(self.get(entity_id)["snapshot"]):
            raise Refusal(400, "AGENT_GRANT_INVALID")
        self.observe(entity_id, {"status": "revoked"}, time.time())
        return {"grant": {"grant_id": entity_id}}
