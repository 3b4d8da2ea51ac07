import datetime
import multiprocessing
import os
import stat
import subprocess
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mcp import Client, StdioServerParameters

from daemon_runtime.base.errors import InputError, StoreError
from parquet_mcp import tables
from parquet_mcp.folder import Folder
from tests.support import peers
from tests.support.forked import sdk_python
from tests.support.host import AGENT

ACCOUNTS = [
    {"id": 1, "name": "rent", "sats": 500},
    {"id": 2, "name": "food", "sats": None},
    {"id": 3, "name": "rainy day", "sats": 9000},
]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    pq.write_table(pa.Table.from_pylist(ACCOUNTS), tmp_path / "data/accounts.parquet", compression="zstd")
    pq.write_table(pa.table({"secret": ["x"]}), tmp_path / "data/payroll.parquet")
    return tmp_path / "data"


@pytest.fixture
def folder(data):
    return Folder(data)


def read(folder, name="accounts", columns=None, filters=None, limit=100, offset=0):
    return tables.read(folder, name, columns, filters or {}, limit, offset)


@pytest.mark.anyio
@pytest.mark.parametrize("behind_proxy", [False, True])
async def test_a_real_client_uses_every_tool_and_tables_binds(host, data, behind_proxy):
    host.grant("tool:parquet:list_data_types", {"op": "tool:parquet:*", "param_constraints": {"tables": ["accounts"]}})
    server = [peers.need("parquet-mcp"), str(data)]
    command, *arguments = host.proxy_command(*sdk_python(*server), name="parquet") if behind_proxy else server
    env = host.env | {"AGENT_SUB": AGENT}
    async with Client(StdioServerParameters(command=command, args=arguments, env=env)) as client:

        async def call(tool, data_type="accounts", **arguments):
            result = await client.call_tool(tool, {"data_type": data_type, **arguments})
            return result.content[0].text if result.is_error else result.structured_content

        hints = {it.name: it.annotations for it in (await client.list_tools()).tools}
        assert {name: (it.read_only_hint, it.destructive_hint, it.idempotent_hint) for name, it in hints.items()} == {
            **dict.fromkeys(["list_data_types", "get_schema", "read_parquet"], (True, False, True)),
            "add_record": (False, False, False),
            **dict.fromkeys(["update_records", "delete_records"], (False, True, True)),
        }
        assert await call("list_data_types") == {"data_types": ["accounts", "payroll"]}
        assert (await call("get_schema"))["columns"][0] == {"name": "id", "type": "int64", "nullable": True}
        assert await call("add_record", record={"id": 4, "name": "é€🙂"}) == {"added": 1, "created": False}
        assert await call("update_records", filters={"sats": None}, updates={"sats": 7}) == {"updated": 2}
        assert await call("delete_records", filters={"id": 2}) == {"deleted": 1}
        assert await call("read_parquet", columns=["name"], filters={"sats": {"lt": 600}}, limit=5) == {
            "records": [{"name": "rent"}, {"name": "é€🙂"}],
            "has_more": False,
        }
        assert "did you mean `sats`" in await call("read_parquet", columns=["sast"])
        assert "not in the grant's `tables`" in await call("read_parquet", "payroll", table="accounts")
        assert "not in the grant's `tables`" in await call("delete_records", "payroll", filters={"secret": "x"})
    assert pq.read_table(data / "payroll.parquet").num_rows == 1
    assert [record["result"] for record in host.records()] == ["allowed"] * 7 + ["denied"] * 2


def test_a_missing_folder_is_named(tmp_path):
    done = subprocess.run([peers.need("parquet-mcp"), tmp_path / "none"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "is not a folder" in done.stderr


@pytest.mark.parametrize(
    ("filters", "ids"),
    [
        ({"name": "rent"}, [1]),
        ({"id": 3.0}, [3]),
        ({"id": [1, 3]}, [1, 3]),
        ({"id": []}, []),
        ({"sats": None}, [2]),
        ({"sats": [None, 500]}, [1, 2]),
        ({"sats": {"ne": 500}}, [2, 3]),
        ({"sats": {"ne": None}}, [1, 3]),
        ({"sats": {"$gte": 500, "$lt": 9000}}, [1]),
        ({"name": {"contains": "r"}, "id": {"gt": 1}}, [3]),
    ],
)
def test_reading_and_deleting_agree_on_what_matches(folder, filters, ids):
    assert [row["id"] for row in read(folder, filters=filters)["records"]] == ids
    assert tables.delete(folder, "accounts", filters) == {"deleted": len(ids)}
    assert read(folder)["records"] == [row for row in ACCOUNTS if row["id"] not in ids]


def test_pages_cross_batches(data, folder):
    pq.write_table(pa.table({"n": range(200_000)}), data / "many.parquet")
    page = read(folder, "many", filters={"n": {"gte": 10}}, limit=600, offset=65_400)
    assert page == {"records": [{"n": n} for n in range(65_410, 66_010)], "has_more": True}
    assert read(folder, "many", limit=256)["has_more"]
    assert read(folder, "many", limit=2, offset=199_998)["has_more"] is False
    assert tables.update(folder, "many", {"n": [0, 199_999]}, {"n": -1}) == {"updated": 2}
    tables.add(folder, "many", {"n": 5})
    assert pq.read_table(data / "many.parquet")["n"].to_pylist() == [-1, *range(1, 199_999), -1, 5]


def test_too_large_an_answer_is_refused(data, folder):
    pq.write_table(pa.table({"text": ["x" * (1 << 19)] * 5}), data / "wide.parquet")
    assert len(read(folder, "wide", limit=3)["records"]) == 3
    with pytest.raises(InputError, match="fewer rows or columns"):
        read(folder, "wide")


@pytest.mark.parametrize(
    ("kind", "stored", "in_json"),
    [
        (pa.int64(), 9007199254740993, 9007199254740993),
        (pa.float64(), 0.1, 0.1),
        (pa.bool_(), True, True),
        (pa.large_string(), "a\0é", "a\0é"),
        (pa.dictionary(pa.int32(), pa.string()), "red", "red"),
        (pa.binary(), b"\xff\0", "/wA="),
        (pa.decimal128(30, 2), Decimal("1234567890123456789012.50"), "1234567890123456789012.50"),
        (pa.date32(), datetime.date(2027, 1, 31), "2027-01-31"),
        (pa.time64("us"), datetime.time(9, 30), "09:30:00.000000"),
        (pa.timestamp("ns"), 1_000_000_001, "1970-01-01 00:00:01.000000001"),
        (pa.timestamp("ms", "UTC"), 1000, "1970-01-01 00:00:01.000Z"),
        (pa.duration("s"), 90, 90),
        (pa.list_(pa.date32()), [datetime.date(2027, 1, 31), None], ["2027-01-31", None]),
        (
            pa.struct([("at", pa.timestamp("ns")), ("n", pa.int8())]),
            {"at": 1},
            {"at": "1970-01-01 00:00:00.000000001", "n": None},
        ),
        (pa.map_(pa.string(), pa.int64()), [("a", 1)], [["a", 1]]),
    ],
    ids=lambda it: str(it) if isinstance(it, pa.DataType) else "",
)
def test_what_is_read_can_be_written_back_without_loss(data, folder, kind, stored, in_json):
    path = data / "typed.parquet"
    pq.write_table(pa.table({"id": [1, 2], "value": pa.array([stored, None], kind)}), path)
    before = pq.read_table(path)
    assert read(folder, "typed")["records"][0]["value"] == in_json
    tables.update(folder, "typed", {"id": 2}, {"value": in_json})
    tables.add(folder, "typed", {"id": 3, "value": in_json})
    after = pq.read_table(path)
    assert after.schema == before.schema
    assert [row["value"] for row in read(folder, "typed")["records"]] == [in_json] * 3
    if not pa.types.is_nested(kind):
        assert len(read(folder, "typed", filters={"value": in_json})["records"]) == 3


@pytest.mark.parametrize(
    ("change", "arguments", "words"),
    [
        (tables.add, [{"id": 1.5}], "does not fit"),
        (tables.add, [{"id": True}], "does not fit"),
        (tables.add, [{"id": "7"}], "does not fit"),
        (tables.add, [{"id": 1 << 63}], "does not fit"),
        (tables.add, [{"name": 7}], "does not fit"),
        (tables.add, [{"Name": "x"}], "no column `Name`"),
        (tables.add, [{}], "is empty"),
        (tables.update, [{"id": 1}, {}], "is empty"),
        (tables.update, [{"id": 1}, {"sats": [1]}], "does not fit"),
        (tables.update, [{}, {"sats": 0}], "every row"),
        (tables.delete, [{}], "every row"),
        (tables.delete, [{"id": {}}], "is empty"),
        (tables.delete, [{"id": {"above": 1}}], "no operator"),
        (tables.delete, [{"id": {"gt": None}}], "not null"),
        (tables.delete, [{"id": {"contains": "1"}}], "does not apply"),
        (tables.delete, [{"nope": 1}], "no column"),
    ],
)
def test_a_bad_change_is_refused_and_leaves_the_file_alone(data, folder, change, arguments, words):
    before = (data / "accounts.parquet").read_bytes()
    with pytest.raises(InputError, match=words):
        change(folder, "accounts", *arguments)
    assert (data / "accounts.parquet").read_bytes() == before
    assert not list(data.glob(".*.draft"))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.float32(), 1e300),
        (pa.decimal128(5, 2), "1.005"),
        (pa.timestamp("ms"), "2027-01-31T09:30:00.0001"),
        (pa.timestamp("ms", "UTC"), "2027-01-31T09:30:00"),
        (pa.list_(pa.string()), "abc"),
        (pa.struct([("a", pa.int8())]), {"b": 1}),
        (pa.int8(), None),
    ],
)
def test_a_value_is_never_cut_to_fit(data, folder, kind, value):
    pq.write_table(pa.schema([pa.field("value", kind, nullable=False)]).empty_table(), data / "typed.parquet")
    with pytest.raises(InputError):
        tables.add(folder, "typed", {"value": value})


def test_a_first_record_makes_the_table(folder):
    for vague in (None, [], {}, [1, "a"], {"a": None}):
        with pytest.raises(InputError, match="shows none"):
            tables.add(folder, "notes", {"tags": vague})
    assert "notes" not in folder.names()
    assert tables.add(folder, "notes", {"tags": ["a"]})["created"]
    tables.delete(folder, "notes", {"tags": {"ne": None}})
    assert read(folder, "notes")["records"] == []
    assert not tables.add(folder, "notes", {"tags": []})["created"]
    assert read(folder, "notes")["records"] == [{"tags": []}]


@pytest.mark.parametrize(
    "name", ["../outside", "{tmp}/outside", "a/../../outside", "..", "", "accounts\0", "accounts\n", "link", "x" * 300]
)
def test_a_name_cannot_leave_the_folder(tmp_path, data, folder, name):
    outside = tmp_path / "outside.parquet"
    pq.write_table(pa.table({"id": [1]}), outside)
    (data / "link.parquet").symlink_to(outside)
    name = name.format(tmp=tmp_path)
    for act in (
        lambda: read(folder, name),
        lambda: tables.describe(folder, name),
        lambda: tables.add(folder, name, {"id": 2}),
        lambda: tables.delete(folder, name, {"id": 1}),
    ):
        with pytest.raises(InputError, match="table"):
            act()
    assert folder.names() == ["accounts", "payroll"]
    assert pq.read_table(outside).to_pylist() == [{"id": 1}]
    assert sorted(os.listdir(tmp_path)) == ["data", "outside.parquet"]


def test_a_write_keeps_the_files_mode_and_codec(data, folder):
    path = data / "accounts.parquet"
    path.chmod(0o640)
    (data / ".accounts.draft").write_text("left by a killed writer")
    tables.add(folder, "accounts", {"id": 4})
    metadata = pq.read_metadata(path)
    assert (metadata.num_row_groups, metadata.row_group(0).column(0).compression) == (1, "ZSTD")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_a_failed_write_or_a_damaged_file_loses_nothing(data, folder, monkeypatch):
    (data / "broken.parquet").write_text("not Parquet")
    with pytest.raises(StoreError, match="check its file"):
        tables.add(folder, "broken", {"id": 1})
    assert (data / "broken.parquet").read_text() == "not Parquet"

    def full(descriptor):
        raise OSError(28, "full")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match="No space left"):
        tables.delete(folder, "accounts", {"id": 1})
    assert read(folder)["records"] == ACCOUNTS


def test_two_processes_lose_no_write_and_a_reader_sees_no_half(folder):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        writes = [pool.submit(tables.add, folder, "accounts", {"id": 100 + number}) for number in range(80)]
        while not all(write.done() for write in writes):
            assert read(folder, limit=3)["records"] == ACCOUNTS
    assert sorted(row["id"] for row in read(folder, offset=3)["records"]) == list(range(100, 180))
