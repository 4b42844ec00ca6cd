"""What a user is shown: folded plans, figures, the page, progress and the log."""

import logging
import re
import time

import pytest
import torch

import meshfuser
from meshfuser import ops
from meshfuser._base import progress
from meshfuser._reports.figures import bytes_text, time_text
from meshfuser._reports.names import folded_text
from support.models import tiny
from support.programs import define


def test_figures_are_written_as_people_do():
    assert list(map(time_text, [1.79, 0.9996, 0.3224, 1.23e-5, 4321])) == [
        "1.79 s",
        "1 s",
        "322 ms",
        "12.3 µs",
        "4,321 s",
    ]
    assert list(map(bytes_text, [0, 999, 999_700, 11_700_000_000])) == ["0 B", "999 B", "1 MB", "11.7 GB"]


def test_only_layers_that_are_alike_are_folded():
    def layer(number, width):
        return [
            f"tv{2 * number}: f32[{width}] = mul(h.{number}.w)",
            f"tv{2 * number + 1}: f32[4] = neg(tv{2 * number})",
        ]

    lines = [line for number, width in enumerate([4, 4, 4, 4, 8]) for line in layer(number, width)]
    assert folded_text(lines) == [*layer(0, 4), "... the 2 lines above, for 3 more layers", *layer(4, 8)]
    wired = [f"tv{number + 1}: f32[4] = mul(tv{0 if number == 4 else number}, h.{number}.w)" for number in range(6)]
    assert folded_text(wired) == [*wired[:2], "... the line above, for 2 more layers", *wired[4:]]
    chain = [f"tv{number + 1}: f32[4] = neg(tv{number})" for number in range(9)]
    assert folded_text(chain) == chain


def test_a_deeper_model_has_no_longer_a_plan(op_by_op, tmp_path):
    def lengths(layers):
        plan = meshfuser.compile(tiny("LlamaForCausalLM", num_hidden_layers=layers)).plan(
            torch.ones(1, 3).long(), use_cache=False
        )
        plan.write_html(tmp_path / "plan.html")
        return len(str(plan).splitlines()), (tmp_path / "plan.html").read_text().count("<li")

    with torch.no_grad():
        assert lengths(5) == lengths(12)


def test_the_page_draws_memory_over_time(op_by_op, tmp_path):
    x = torch.ones(500, 1000)
    define(lambda x: ops.neg(ops.sum(ops.neg(x), [1])), x).plan([x]).write_html(tmp_path / "plan.html")
    page = (tmp_path / "plan.html").read_text()
    assert re.findall(r"<title>([\d.]+ \w+), (\w+), \w+ at test_reports.py", page) == [
        ("2 MB", "neg"),
        ("2 MB", "sum"),
        ("4 kB", "neg"),
    ]


@pytest.mark.parametrize(("rank", "setting", "is_shown"), [("0", "1", True), ("1", "1", False), ("0", "", False)])
def test_progress_is_shown_by_the_first_rank_on_a_terminal(op_by_op, monkeypatch, capsys, rank, setting, is_shown):
    def slow_function(x):
        time.sleep(0.2)
        return x + 1

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "launched_rank", lambda: int(rank))
    monkeypatch.setenv("MESHFUSER_PROGRESS", setting)
    assert meshfuser.compile(slow_function)(torch.ones(1)) == 2
    assert bool(re.search("meshfuser: tracing .*slow_function", capsys.readouterr().err)) == is_shown


def test_the_log_says_why_a_call_is_traced_again(op_by_op, caplog):
    layer = torch.nn.Dropout(0)
    compiled = meshfuser.compile(lambda x: layer(x) if layer.training else -x)
    with caplog.at_level(logging.INFO, "meshfuser"):
        for x in [torch.ones(2), torch.ones(2), torch.ones(3), torch.ones(4), torch.ones(4).double()]:
            compiled(x)
        layer.eval()
        compiled(x)
    reasons = [message.partition("<lambda> ")[2] for message in caplog.messages if message.startswith("tracing")]
    assert reasons[:3] == [
        "for the first time",
        "again: x was float32[2] on cpu and is now float32[3] on cpu",
        "again: x was float32[3] on cpu and is now float64[4] on cpu",
    ]
    assert len(reasons) == 4 and re.fullmatch(r"again: `.*training` has changed", reasons[3])


def test_the_log_names_the_function_that_is_planned(op_by_op, caplog):
    with caplog.at_level(logging.INFO, "meshfuser"):
        meshfuser.compile(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    planned = [message for message in caplog.messages if message.startswith("planning")]
    assert planned == ["planning Linear for the first time", "planning the backward of Linear for the first time"]


def test_the_log_says_why_a_definition_is_planned_again(op_by_op, caplog):
    x = torch.ones(3, 3)
    fd = define(ops.neg, x)
    with caplog.at_level(logging.INFO, "meshfuser"):
        for given in [x, x, x.T]:
            fd.execute([given])
    first, second = caplog.messages
    assert first.endswith("for the first time") and second.endswith("is now float32[3, 3] on cpu with strides [1, 3]")
