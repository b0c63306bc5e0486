import copy
import dataclasses
import json
import random
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import plait
from plait.explain.records import Saving
from support import assert_same, in_new_process, llama, put

BENCHMARKS = str(Path(__file__).parents[2] / "benchmarks")
HOSTILE = '</title></svg><script>alert(1)</script><img src=x onerror="x">[bold]\x1b[2J\n\u202e\udcff'


def next_line():
    return f"{__file__}:{sys._getframe(1).f_lineno + 1}"


def training_step(model, ids, microbatches=1):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        for part in ids.chunk(microbatches):
            part = part.to("plait")
            loss = model(input_ids=part, labels=part).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def explain_and_run(step):
    report = plait.explain(step)
    plait.reset_metrics()
    result = step()
    plait.sync()
    del result
    return report, plait.metrics()


def assert_foretold(report, metrics):
    assert report.counts == metrics["collectives"]
    assert report.peak_bytes == pytest.approx(metrics["peak_bytes"], rel=0.1)


def first_steps_of_the_benchmark():
    sys.path.insert(0, BENCHMARKS)
    from workloads import LLAMAS

    results = []
    for name in ("tiny", "small"):
        for axis in ("fsdp", "tp"):
            model = plait.parallelize(LLAMAS[name].model(), plait.make_mesh(**{axis: 2}))
            step = training_step(model, LLAMAS[name].inputs()["input_ids"])
            results += [explain_and_run(step), explain_and_run(step)]
    return results


def test_it_foretells_the_benchmarks_first_and_second_steps():
    for report, metrics in in_new_process(2, first_steps_of_the_benchmark):
        assert report.counts.total() >= 16
        assert_foretold(report, metrics)
        assert report.bytes_received == metrics["bytes_received"]
        assert report.findings == ()


@pytest.mark.parametrize(
    "sizes", [{"dp": 4}, {"fsdp": 2, "tp": 2}, {"cp": 2, "tp": 2}, {"pp": 2, "fsdp": 2}], ids=str
)
def test_it_foretells_a_step_on_any_mesh(sizes):
    model = plait.parallelize(llama(vocab_size=2048), plait.make_mesh(**sizes))
    step = training_step(model, torch.randint(128, (8, 32)), microbatches=2)
    step()
    plait.sync()
    report, metrics = explain_and_run(step)
    assert_foretold(report, metrics)
    assert {axis for each in report.collectives for axis in each.axes} == sizes.keys()
    assert [mesh.axes for mesh in report.meshes] == [sizes]
    assert {event.stage for event in report.timeline} == set(range(sizes.get("pp", 1)))
    if "pp" not in sizes:
        assert sum(each.bytes for each in report.collectives) == report.bytes_received == metrics["bytes_received"]
    assert [each.name for each in report.parameters] == [name for name, _ in model.named_parameters()]
    assert "<svg" in report.to_html()


def peaks_when_a_step_begins_by_clearing_gradients():
    model = plait.parallelize(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))), plait.make_mesh(fsdp=2))
    optimizer = torch.optim.SGD(model.parameters())
    unused = put(torch.ones(2**17)) + 1

    def step():
        optimizer.zero_grad()
        model(torch.ones(512, 256).to("plait")).square().sum().backward()
        optimizer.step()

    step()
    plait.sync()
    report, metrics = explain_and_run(step)
    return report.peak_bytes, metrics["peak_bytes"], unused.numel()


def test_the_peak_has_what_the_step_does_not_touch_but_not_what_it_frees():
    foretold, measured, _ = in_new_process(2, peaks_when_a_step_begins_by_clearing_gradients)
    assert foretold == pytest.approx(measured, rel=0.1)


def test_a_collective_has_its_module_its_line_and_its_annotations(mesh):
    model = nn.ModuleDict({"down": nn.Linear(64, 8, bias=False)}).to("plait")
    x = put(torch.randn(4, 64))
    annotation = next_line()
    plait.mark_sharding(model.down.weight, mesh, (None, "y"))
    line = next_line()
    report = plait.explain(lambda rows, scale: (model.down(rows) * scale).relu(), x, scale=2)
    (collective,) = report.collectives
    assert (collective.kind, collective.axes, collective.bytes) == ("all_reduce", ("y",), 4 * 8 * 4)
    assert (collective.module, collective.line, collective.annotations) == ("down", line, (annotation,))
    (weight,) = report.parameters
    assert (weight.name, weight.spec, weight.bytes) == ("down.weight", ((), ("y",)), 8 * 32 * 4)
    assert (weight.annotation, weight.sharding) == (annotation, plait.sharding_of(model.down.weight).iota_form())


def test_a_bad_annotation_heads_the_report():
    mesh = plait.make_mesh(fsdp=4)
    model = plait.parallelize(llama(), mesh)
    step = training_step(model, torch.randint(128, (8, 32)))
    good = plait.explain(step)
    line = next_line()
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *a: plait.mark_sharding(a[2], mesh, (None,) * 3))
    bad = plait.explain(step)
    assert good.findings == ()
    assert (bad.findings[0].kind, bad.findings[0].line) == ("needless_annotation", line)
    assert bad.findings[0].bytes == bad.bytes_received - good.bytes_received
    assert line.rpartition("/")[2] in str(bad).splitlines()[0]
    assert any(line in each.annotations for each in bad.collectives)


def test_an_op_that_runs_gathered_is_a_finding(mesh):
    x = put(torch.randn(8, 8), mesh, ("x", None))
    line = next_line()
    report, metrics = explain_and_run(lambda: torch.histc(x))
    assert report.gathered_ops == metrics["gathered_ops"] != {}
    assert (line, 4 * 8 * 4) in [(each.line, each.bytes) for each in report.findings if each.kind == "gathered_op"]


class Training:
    """With as many kinds of state as a step can have."""

    def __init__(self):
        torch.manual_seed(1)
        random.seed(1)
        np.random.seed(1)
        self.generator = torch.Generator().manual_seed(1)
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 8)
        self.model = plait.parallelize(nn.Sequential(*layers), plait.make_mesh(fsdp=4))
        self.model.register_buffer("seen", torch.zeros((), device="plait"))
        self.model.generator = self.generator
        self.loose = put(torch.ones(8).requires_grad_())
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def step(self, fails=False):
        x = torch.randn(8, 8) + torch.rand(8, generator=self.generator) + random.random() + np.random.rand()
        self.optimizer.zero_grad()
        loss = (self.model(x.to("plait")) * self.loose).square().mean()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.loose.data = self.loose.data - 0.1 * self.loose.grad
        self.model.seen = self.model.seen + 1
        if fails:
            self.model.eval().requires_grad_(False)
            raise KeyError("fails")
        return loss

    def state(self):
        tensors = [self.model.state_dict(), self.optimizer.state_dict(), self.scheduler.state_dict(), self.loose]
        tensors += [self.loose.grad, [p.grad for p in self.model.parameters()], self.model.training]
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, tensors)


@pytest.mark.parametrize("fails", [False, True])
def test_training_goes_on_as_if_nothing_had_been_explained(fails):
    plain = Training()
    expected = [plain.step().item() for _ in range(3)]
    training, losses = Training(), []
    for _ in range(3):
        before = plait.metrics()
        if fails:
            with pytest.raises(KeyError, match="fails"):
                plait.explain(training.step, fails=True)
        else:
            assert plait.explain(training.step).collectives
        assert plait.metrics() == before
        losses.append(training.step().item())
    assert losses == expected
    torch.testing.assert_close(training.state(), plain.state(), rtol=0, atol=0)
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_gradient_scaler_is_put_back_when_its_check_cannot_be_read():
    model = nn.Linear(4, 4).to("plait")
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler()

    def step():
        scaler.scale(model(torch.ones(4, device="plait")).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    with pytest.raises(RuntimeError, match="reads a value that depends on the parameters"):
        plait.explain(step)
    step()
    assert_same(model.bias.grad, torch.ones(4))


def test_a_backward_pass_that_began_before_can_still_be_done():
    weight = nn.Parameter(torch.full((4,), 3.0).to("plait"))
    loss = weight.square().sum()
    report = plait.explain(lambda: weight.detach().mul_(2))
    loss.backward()
    assert_same(weight.grad, torch.full((4,), 6.0))
    assert [each.shape for each in report.parameters] == [(4,)]


def test_masks_can_be_read_but_losses_cannot(mesh):
    model, mask, seen = nn.Linear(4, 4).to("plait"), put(torch.tensor([1.0, 0, 1, 1]), mesh, ("x",)), []

    def step(reads_the_loss):
        seen.append((mask * 2).sum().item())
        loss = model(mask).sum()
        seen.append(next_line())
        return loss.item() if reads_the_loss else loss

    report, metrics = explain_and_run(lambda: step(False))
    assert seen[0] == 6
    assert report.counts == metrics["collectives"]
    with pytest.raises(RuntimeError, match="depends on the parameters") as error:
        plait.explain(step, True)
    assert seen[-1] in str(error.value)


def test_what_was_computed_inside_has_no_value():
    kept = []
    plait.explain(lambda: kept.append(torch.ones(2, device="plait") + 1))
    with pytest.raises(RuntimeError, match=r"made inside plait\.explain"):
        kept[0].cpu()


def test_a_model_that_is_too_large_to_exist_can_be_built_inside():
    def step():
        with torch.device("meta"):
            model = nn.Linear(2**20, 2**20, bias=False)
        return plait.parallelize(model, plait.make_mesh(fsdp=4))(torch.ones(4, 2**20, device="plait"))

    report = plait.explain(step, hardware="h100")
    assert [each.bytes for each in report.parameters] == [2**40]
    assert report.peak_bytes > 2**40
    assert report.refusal is not None
    assert "Estimated time on h100" in str(report)


def test_repeated_layers_are_folded_and_the_page_stops_growing():
    def report_of(layers):
        model = plait.parallelize(llama(layers), plait.make_mesh(fsdp=2, tp=2))
        return plait.explain(training_step(model, torch.randint(128, (4, 8))), hardware="h100")

    few, many = report_of(3), report_of(5)
    assert len(str(few).splitlines()) == len(str(many).splitlines())
    assert "model.layers.*.mlp.down_proj.weight" in str(many)
    huge = copy.copy(many)
    vars(huge).update({key: getattr(many, key) * 20 for key in ("timeline", "collectives", "parameters")})
    assert Page(huge.to_html()).tags.count("rect") == Page(many.to_html()).tags.count("rect")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_names_and_paths_stay_text(tmp_path):
    axis = HOSTILE.replace("\udcff", "")
    model = nn.ModuleDict({HOSTILE: nn.Linear(8, 8, bias=False)}).to("plait")
    scope = {"plait": plait, "layer": model[HOSTILE], "mesh": plait.make_mesh(**{axis: 4}), "axis": axis}
    source = """def step(x):
        plait.mark_sharding(layer.weight, mesh, (None, axis))
        return layer(x).histc()"""
    exec(compile(source, HOSTILE, "exec"), scope)
    scope["step"].__name__ = axis
    report = plait.explain(scope["step"], put(torch.ones(8, 8)))
    assert "<script>alert(1)</script>" in str(report)
    assert str(report).replace("\n", "").isprintable()
    report.write_html(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert page.text.count('<script>alert(1)</script><img src=x onerror="x">[bold]\\x1b[2J\\n\\u202e') > 5
    assert not {"script", "img", "link", "a"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    loaded = json.loads(report.to_json())
    assert loaded["parameters"][0]["name"] == f"{HOSTILE}.weight"
    assert loaded["counts"] == report.counts == {"all_reduce": 1}


def test_savings_and_a_refusal_are_shown_as_text():
    savings = [Saving("recomputed", "aten::mm", f"layers.{i}.mlp", "model.py:7", 1000, 0.002, 1) for i in range(3)]
    savings += [Saving("tiled", "aten::addmm", HOSTILE, HOSTILE, 8000, 1e-5, 4)]
    changes = {"savings": tuple(savings), "refusal": f"It does not fit.\n  {HOSTILE}", "host_bytes": 5000}
    report = dataclasses.replace(plait.explain(lambda: None), **changes)
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[0] == "It does not fit."
    assert "".join(lines).isprintable()
    assert {"Host memory a device 5.0 kB", "3 x 3.0 kB 6 ms aten::mm model.py:7 layers.*.mlp"} <= set(lines)
    page = Page(report.to_html())
    assert page.text.index("It does not fit.") < page.text.index("aten::addmm in 4 tiles")
    assert page.text.count("<script>alert(1)</script>") == 3
    assert not {"script", "img"} & set(page.tags)
    assert json.loads(report.to_json())["savings"][-1]["tiles"] == 4


def explain_under_caps():
    model = llama(4).to("plait")
    step = training_step(model, torch.randint(128, (16, 128)))
    step()
    plait.sync()
    free = plait.explain(step)
    assert (free.refusal, free.host_bytes) == (None, 0)

    plait.use_spmd(memory_cap=(cap := free.peak_bytes // 2))
    report, metrics = explain_and_run(step)
    assert max(report.peak_bytes, metrics["peak_bytes"]) <= cap
    assert report.refusal is None
    assert len(report.savings) > len(free.savings)
    assert all(each.bytes > 0 and ".py:" in each.line for each in report.savings)
    assert report.savings[0].kind.capitalize() in str(report)
    assert plait.explain(step, hardware="h100").peak_bytes <= cap

    plait.use_spmd(memory_cap=free.peak_bytes // 1000)
    refused = plait.explain(step)
    assert str(refused).startswith(refused.refusal.splitlines()[0])
    with pytest.raises(torch.OutOfMemoryError):
        step().item()


def test_it_plans_under_the_running_cap_as_the_step_will():
    in_new_process(1, explain_under_caps)


def test_it_plans_for_the_memory_of_other_hardware():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))).to("plait")
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.ones(4, 512, device="plait")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    plait.sync()
    h100 = plait.Hardware.load("h100")
    cap = plait.explain(step, hardware=h100).peak_bytes - sum(p.nbytes for p in model.parameters())
    report = plait.explain(step, hardware=dataclasses.replace(h100, memory_bytes=cap))
    assert (report.refusal, report.peak_bytes <= cap, report.host_bytes > 0) == (None, True, True)
    assert "plait::reload" in {event.name for event in report.timeline}
    assert "Offloaded" in str(report)
    assert "Offloaded" in Page(report.to_html()).text


def test_a_step_that_does_nothing_has_an_empty_report():
    report = plait.explain(lambda: None)
    assert (report.collectives, report.timeline, report.estimated_seconds) == ((), (), 0)
    assert "none" in str(report)
    assert "none" in Page(report.to_html()).text


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="fn must be callable, but got Tensor"):
        plait.explain(torch.ones(1))
    with pytest.raises(TypeError, match="hardware must be"):
        plait.explain(print, hardware=8)
    with pytest.raises(ValueError, match=r"'h10' is neither a file nor one of the presets .*h100"):
        plait.explain(print, hardware="h10")
    with pytest.raises(RuntimeError, match="within itself"):
        plait.explain(plait.explain, print)
    assert_same(put(torch.ones(2)) + 1, torch.full((2,), 2.0))


def test_a_gather_from_one_device_alone_is_counted():
    x = put(torch.ones(1, 8), mesh := plait.make_mesh(x=4), ("x", None))

    def gather():
        return plait.mark_sharding(x.exp(), mesh, (None, None)), plait.mark_sharding(x.sin(), mesh, ("x", None))

    report, kept = plait.explain(gather), gather()
    plait.sync()
    assert report.counts == plait.metrics()["collectives"] == {"all_gather": 1}
    assert (report.bytes_received, plait.metrics()["bytes_received"]) == (kept[0].nbytes,) * 2
