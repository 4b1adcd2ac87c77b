"""`tw.distributed.tune` and its records, on CPUs over gloo."""

import contextlib
import importlib.util
import itertools
import json
import os
import socket
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from collective_cases import FUNCTIONS, GATHER, REDUCE, SCATTER, Case
from fused_stand_in import TILES
from rank_helpers import cache_of_its_own, fusing_group, is_last, new_group, ones

import tilewright as tw
from tilewright.distributed import arenas, dispatch, groups, probes, tune, tuning, unfused
from tilewright.distributed.channel import MAX_PAYLOAD
from tilewright.distributed.groups import state_of
from tilewright.distributed.records import ROUTES
from tilewright.distributed.routes import FUSED, WHOLE, Choice, Route, fused_with, pipelined
from tilewright.spec.plan import Tile
from tilewright.storage import record, store
from tilewright.storage.record import MALFORMED, Record
from tilewright.storage.store import RecordWarning

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")

WIDE, NARROW, SHORT = map(fused_with, TILES)
CHUNKS = pipelined(2)
BARE = Case(SCATTER, dtype=torch.bfloat16)
VERSION_1 = """{"format": "tilewright-record", "version": 1, "kind": "route",
 "key": {"card": {"name": "cpu", "arch": "cpu", "sms": 8},
  "shape": {"m": 32, "n": 8, "k": 16, "dtype": "bf16", "layout": "row-row", "world_size": 2,
   "collective": "reduce_scatter"},
  "group": {"ranks": 2, "backend": "gloo", "hosts": 1, "devices": "93d78f12e9b4fce5"}},
 "value": {"best": {"route": {"kind": "fused", "tile": [128, 128, 64]}, "us": 410.5},
  "unfused": {"route": {"kind": "pipelined", "chunks": 4, "spare_sms": 16}, "us": 520.0}},
 "versions": {"torch": "2.11.0", "triton": "3.6.0"}, "date": "2026-12-26T08:00:00+00:00"}"""
"""Of `BARE` on two ranks. Later releases must go on finding it, so never change it."""


@pytest.fixture(scope="module")
def world(worlds):
    return worlds[2]


def on_two_ranks(function):
    """Turn a function that both ranks run, each with a cache folder of its own, into a test."""

    def test(world, tmp_path):
        world.run(run_check, function.__name__, tmp_path)

    test.on_each_rank = function
    return test


def run_check(name, folder):
    with cache_of_its_own(folder / str(dist.get_rank())), warnings.catch_warnings():
        warnings.simplefilter("error", RecordWarning)
        globals()[name].on_each_rank()


def tuned(case, group, times, **more):
    """The routes that `times` leaves out take as long as whole, 1 s."""
    a, b, options = case.arguments(group)
    with (
        mock.patch.object(tuning.RouteRace, "_seconds", lambda self, route, repeats: times.get(route, 1.0)),
        mock.patch.multiple(tuning, _PIPELINES=((2, 16),), _ALL_PIPELINES=((2, 16),)),
    ):
        return tune(getattr(tw.distributed, case.function), a, b, group, **options | more)


def route_of(case, group, **more):
    case.check(group, **more)
    return probes.last_route(group)


def warning_on_rank_0(text):
    return contextlib.nullcontext() if dist.get_rank() else pytest.warns(RecordWarning, match=text)


def plant(text):
    """Under the name of `VERSION_1`, as if another process had written it."""
    if dist.get_rank() == 0:
        store.folder().mkdir(parents=True, exist_ok=True)
        ROUTES.path(json.loads(VERSION_1)["key"]).write_text(text)
    store.plan_afresh()


def fresh(**changes):
    return json.dumps(json.loads(VERSION_1) | {"versions": record.versions()} | changes)


# Choosing


def test_a_route_must_gain_over_five_percent_on_the_best_simpler_one():
    assert tuning.choose({WHOLE: 100, CHUNKS: 96, WIDE: 92}) == Choice(WHOLE, WHOLE)
    assert tuning.choose({WHOLE: 100, CHUNKS: 90, WIDE: 86}) == Choice(CHUNKS, CHUNKS)
    assert tuning.choose({WHOLE: 100, CHUNKS: 90, WIDE: 85, NARROW: 84}) == Choice(NARROW, CHUNKS)
    assert tuning.choose({WHOLE: 100}) == Choice(WHOLE, WHOLE)


def test_a_vote_holds_the_whole_route():
    routes = [WHOLE, FUSED, WIDE, NARROW, SHORT, fused_with(Tile(480, 480, 480)), fused_with(Tile(32, 32, 32))]
    routes += itertools.starmap(pipelined, itertools.product((2, 63), (0, 16, 255)))
    assert [Route.of_code(route.code) for route in routes] == routes
    assert all(dispatch._FOR_A_SURVEY < route.code <= MAX_PAYLOAD for route in routes)


@on_two_ranks
def test_tune_times_every_route_and_reads_no_argument():
    a, b = (torch.full_like(tensor, torch.nan) for tensor in ones())
    with new_group() as group, mock.patch.multiple(tuning, _ROUNDS=1, _MOST_REPEATS=1):
        found = tune(tw.distributed.all_gather_matmul, a, b, group, activation="swiglu")
        *timed, fused = found.trials
        assert all(trial.time_us > 0 and trial.objection is None for trial in timed) and "sm_90" in fused.objection
        assert str(found).startswith("all_gather_matmul 24x8x4 float32 on 2 ranks") and "<- chosen" in str(found)
        assert state_of(group).channel.gather("the tables", str(found)) == [str(found)] * 2
        tw.distributed.all_gather_matmul(a, b, group, activation="swiglu")
        assert probes.last_route(group) == found.choice

        with pytest.raises(TypeError, match="save='no' is not a bool"):
            tune(tw.distributed.matmul_all_reduce, a, b, group, save="no")
        with pytest.raises(RuntimeError, match="save is False on rank 0 but True on rank 1"):
            tune(tw.distributed.matmul_all_reduce, a, b, group, save=is_last())


@on_two_ranks
def test_auto_fuses_only_what_was_faster_on_the_slowest_rank_and_equal():
    with fusing_group() as (group, stand_in):
        assert tuned(BARE, group, {WIDE: 0.96 if is_last() else 0.5}).choice == route_of(BARE, group) == WHOLE
        times = {CHUNKS: 0.8, WIDE: 0.6, NARROW: 0.5, SHORT: 0.4}
        for exhaustive, route in ((False, NARROW), (True, SHORT)):
            assert tuned(BARE, group, times, exhaustive=exhaustive).choice == route
            stand_in.last_tile = None
            assert route_of(BARE, group) == route and stand_in.last_tile == route.tile
        assert route_of(BARE, group, method="unfused") == CHUNKS
        assert route_of(BARE, group, method="fused") == FUSED and stand_in.last_tile is None

        stand_in.error, stand_in.wrong_tiles = 0.5 * is_last(), [WIDE.tile]
        found = tuned(BARE, group, times)
        assert found.choice == route_of(BARE, group) == CHUNKS
        assert "differs from the plain pair's on rank 1" in str(found) and "failed with another tile" in str(found)


@on_two_ranks
def test_tune_covers_the_backward_pass():
    with fusing_group() as (group, stand_in):
        for function in (SCATTER, GATHER):
            case = Case(function, (3, 5, 16), dim=1, tracked="a b", activation="relu")
            assert tuned(case, group, {WIDE: 0.5}).backward.choice == WIDE
            stand_in.launches = 0
            case.check(group)
            assert stand_in.launches == 2
        described = [ROUTES.describe(store.read(path)) for path in store.paths()]
        assert len(set(described)) == (0 if is_last() else 4)


@on_two_ranks
def test_the_kernels_own_source_is_right_with_every_tile_and_runs_the_recorded_one():
    if not (importlib.util.find_spec("triton") and importlib.util.find_spec("greenlet")):
        return
    from fused_stand_in import standing_in
    from simulator import simulated_hopper

    from tilewright.lowering import collectives

    with new_group() as group, standing_in(group, for_kernel=False), simulated_hopper(sms=2):
        for function, route in zip(FUNCTIONS, (WIDE, NARROW, SHORT), strict=True):
            case = Case(function, (9, 64), 64, dtype=torch.bfloat16, bias=True)
            found = tuned(case, group, {route: 0.5}, exhaustive=True)
            assert {trial.route for trial in found.trials if not trial.objection} == {
                WHOLE,
                CHUNKS,
                WIDE,
                NARROW,
                SHORT,
            }
            with mock.patch.object(collectives, "config_of", wraps=collectives.config_of) as lowered:
                assert route_of(case._replace(shape=(20, 64)), group) == route
            assert lowered.call_args.args[0].tile == route.tile
        tw.distributed.check(group)


# What a record holds for


@on_two_ranks
def test_a_record_holds_for_nearby_rows_and_nothing_else():
    with new_group() as group:
        assert tuned(BARE, group, {CHUNKS: 0.5}).saved and len(store.paths()) == (not is_last())
        for rows in (3, 12, 32):
            assert route_of(BARE._replace(shape=(rows, 16)), group) == CHUNKS
        for changes in (
            {"shape": (33, 16)},
            {"shape": (12, 24)},
            {"shape": (2, 6, 16), "dim": 1},
            {"n": 16},
            {"function": REDUCE},
            {"dtype": torch.float16},
            {"out_dtype": torch.float32},
            {"linear": True},
            {"bias": True},
            {"c": True},
            {"alpha": 0.5},
            {"activation": "relu"},
        ):
            assert route_of(BARE._replace(**changes), group) == WHOLE, changes
        assert route_of(BARE, group, sms=4) == WHOLE
        assert not tuned(BARE._replace(shape=(0, 16)), group, {}).saved


@on_two_ranks
def test_a_record_holds_for_the_same_devices_in_another_group():
    def route_in_a_new_group(devices, host="one", shares_memory=True):
        with (
            new_group(shares_memory) as group,
            mock.patch.object(groups, "_identity_of", return_value=devices[dist.get_rank()]),
            mock.patch.object(socket, "gethostname", return_value=host),
        ):
            if not state_of(group).channel.gather("records", len(store.paths()))[0]:
                tuned(BARE, group, {CHUNKS: 0.5})
            return route_of(BARE, group)

    assert route_in_a_new_group("AB") == route_in_a_new_group("BA", host="renamed") == CHUNKS
    assert route_in_a_new_group("AC") == route_in_a_new_group("AB", host=str(dist.get_rank())) == WHOLE
    assert route_in_a_new_group("AB", shares_memory=False) == WHOLE


@on_two_ranks
def test_tuning_unfused_leaves_an_earlier_choice_of_fused():
    with fusing_group() as (group, _):
        tuned(BARE, group, {WIDE: 0.5})
        assert tuned(BARE, group, {CHUNKS: 0.8}, method="unfused").choice == CHUNKS
        assert (route_of(BARE, group), route_of(BARE, group, method="unfused")) == (WIDE, CHUNKS)
        tuned(BARE, group, {CHUNKS: 0.8})
        tuned(BARE, group, {}, method="unfused")
        assert route_of(BARE, group) == WHOLE


@on_two_ranks
def test_save_false_changes_nothing_and_ignored_hides_all():
    with new_group() as group:
        found = tuned(BARE, group, {CHUNKS: 0.5}, save=False)
        assert (found.choice, found.saved, route_of(BARE, group), store.paths()) == (CHUNKS, False, WHOLE, [])
        tuned(BARE, group, {CHUNKS: 0.5})
        tuned(BARE, group, {}, save=False)
        assert route_of(BARE, group) == CHUNKS
        with store.ignored():
            assert route_of(BARE, group) == WHOLE
        assert route_of(BARE, group) == CHUNKS


# Finding records


@on_two_ranks
def test_a_version_1_record_is_found():
    with fusing_group() as (group, _), mock.patch.object(record, "versions", lambda: {"torch": "2.11.1"}):
        plant(VERSION_1)
        assert (route_of(BARE, group), route_of(BARE, group, method="unfused")) == (NARROW, pipelined(4, 16))


def test_a_record_is_described():
    subject, choice = ROUTES.describe(Record.from_json(json.loads(VERSION_1)))
    assert subject.startswith("32x8x16 row-row reduce_scatter world_size=2 (gloo on 1 host")
    assert choice == "fused with 128x128x64 tiles: 410.5 us"


@pytest.mark.parametrize(
    "route",
    [
        None,
        {"kind": "teleported"},
        {"kind": "whole", "ring": True},
        {"kind": "pipelined", "chunks": 64, "spare_sms": 0},
        {"kind": "pipelined", "chunks": 2, "spare_sms": -1},
        {"kind": "pipelined", "chunks": "2", "spare_sms": 0},
        {"kind": "fused", "tile": [128, 512, 64]},
        {"kind": "fused", "tile": [128, 256, 64]},
    ],
)
def test_an_invalid_unfused_route_is_refused(route):
    with pytest.raises(MALFORMED):
        ROUTES.parse(json.loads(VERSION_1)["value"] | {"unfused": {"route": route, "us": 1.0}})


@on_two_ranks
def test_an_unusable_record_is_a_miss_with_one_warning():
    with new_group() as group:
        for text, fault in (
            (VERSION_1[:100], "damaged"),
            (fresh(versions={"torch": "1.0"}), "timed with torch 1.0"),
            (fresh(versions=record.versions() | {"kernels": "0+older"}), "kernels of another release"),
            (fresh(value={"best": {"route": {"kind": "whole"}}}), "lacks 'unfused'"),
        ):
            plant(text)
            with warning_on_rank_0(fault):
                assert route_of(BARE, group) == WHOLE
            assert route_of(BARE, group) == WHOLE

        plant("")  # warnings are errors here, and the group must outlive that
        with pytest.raises(RuntimeError if is_last() else RecordWarning, match="damaged"):
            BARE.check(group)
        assert route_of(Case(REDUCE), group) == WHOLE


@on_two_ranks
def test_a_recorded_fused_route_that_cannot_run_gives_way_to_the_unfused_one():
    def assert_gives_way(group, reason):
        plant(fresh())
        with warning_on_rank_0(reason):
            assert route_of(BARE, group) == pipelined(4, 16)
        assert route_of(BARE, group) == pipelined(4, 16)

    with new_group() as group:
        assert_gives_way(group, "sm_90")
    with fusing_group() as (group, stand_in):
        with mock.patch.object(arenas, "_rendezvous_count", dist.get_rank()):
            assert_gives_way(group, "widest group first")
        assert not stand_in.allocations
        plant(fresh())
        assert route_of(BARE, group) == NARROW
        stand_in.compile_error = "ptxas failed" if is_last() else None
        assert_gives_way(group, r"ptxas failed \(rank 1\)")


@on_two_ranks
def test_only_the_records_of_rank_0_count_however_they_come_and_go():
    found = Record.from_json(json.loads(fresh()))
    with fusing_group() as (group, _):
        for holders in ((1,), (0,), (), (0, 1), (1,)):
            store.write(found) if dist.get_rank() in holders else store.remove(store.paths())
            assert route_of(BARE, group) == (NARROW if 0 in holders else WHOLE)
        plant(fresh())
        with mock.patch.object(store, "read", side_effect=ValueError("it is gone")), warning_on_rank_0("gone"):
            assert route_of(BARE, group) == WHOLE


@on_two_ranks
def test_a_folder_that_cannot_be_written_keeps_the_choice_for_this_process():
    Path(os.environ[store.FOLDER_VARIABLE]).touch()
    with new_group() as group:
        with warning_on_rank_0("cannot be written"):
            assert not tuned(BARE, group, {CHUNKS: 0.5}).saved
        assert route_of(BARE, group) == CHUNKS


@on_two_ranks
def test_a_survey_as_a_groups_first_step_finds_what_later_ones_do():
    group = dist.new_group()
    with mock.patch.object(groups, "_identity_of", lambda place: "a serial number"):
        first, second = (groups.survey(state_of(group).channel, group, torch.device("cpu")) for _ in range(2))
    dist.destroy_process_group(group)
    assert first == second


@on_two_ranks
def test_an_untuned_call_takes_one_step_and_the_short_way_and_touches_no_file():
    def steps_of_a_call(group):
        channel = state_of(group).channel
        with mock.patch.object(channel, "agree", wraps=channel.agree) as agree:
            with mock.patch.object(unfused, "run_bare", wraps=unfused.run_bare) as run_bare:
                Case(REDUCE).check(group)
            assert run_bare.called
        return agree.call_count

    with new_group(shares_memory=False) as group:
        assert steps_of_a_call(group) == 1
        plant(fresh())
        assert steps_of_a_call(group) == 3  # the survey
        with mock.patch.object(store, "folder", side_effect=AssertionError):
            assert steps_of_a_call(group) == 1
