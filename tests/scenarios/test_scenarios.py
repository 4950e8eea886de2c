import json
import subprocess
import sys

import pytest
import torch
from models import CORPUS, needs_corpus, one

import workbench as wb
from workbench.scenarios import dlrm, operator_conformance, tetris


@needs_corpus
def test_dlrm_gives_the_published_outputs_with_the_original_weights():
    published, model = json.loads((CORPUS / "dlrm_weights.json").read_text()), dlrm.DLRM()
    model.load_state_dict({name: torch.tensor(value) for name, value in published["weights"].items()})
    for case in published["cases"].values():
        scores = model(
            torch.tensor(case["dense"]), torch.tensor(case["offsets"]), [torch.tensor(x) for x in case["indices"]]
        )
        torch.testing.assert_close(scores, torch.tensor(case["output"]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("backend", ["torchscript", pytest.param("aoti", marks=pytest.mark.slow), "onnxruntime"])
def test_a_saved_dlrm_takes_any_bags_on_one_build(backend, tmp_path):
    model = dlrm.DLRM()
    empty = dlrm.batch([[1, 2, 3, 4]] * 2, [[[], []], [[1], []], [[], [0, 1]]])
    others = [empty, dlrm.random_batch(model, 1), dlrm.random_batch(model, 9)]
    result = one(
        dlrm.save_torchscript(model, tmp_path / "dlrm.pt"),
        dlrm.random_batch(model, 2),
        backend,
        more_inputs=others,
        atol=1e-4,
    )
    assert result.status == "agrees", result
    torch.testing.assert_close(result.all_outputs[1], model(*empty))


def test_the_realistic_dlrm_has_26_tables_and_a_million_rows():
    rows = [table.num_embeddings for table in dlrm.realistic().emb_l]
    assert (len(rows), sum(rows)) == (26, 1_000_000)


@needs_corpus
def test_the_scenarios_match_their_sources():
    source = json.loads((CORPUS.parent / "scenarios/tetris.json").read_text())
    _, positions, edges, batch = tetris.graph(tetris.pieces())
    assert [tetris.LABELS, positions.tolist(), edges.tolist(), batch.tolist()] == [
        source[x] for x in ("labels", "pos", "edge_index", "batch")
    ]
    source = next(
        x
        for x in json.loads((CORPUS.parent / "scenarios/operator_cases.json").read_text()).values()
        if isinstance(x, list)
    )
    checks = {check.name: check for check in operator_conformance.original_checks()}
    assert sorted(checks) == sorted(case["name"] for case in source)
    for case in (case for case in source if "expected_fill" in case):
        check = checks[case["name"]]
        engine = wb.build(check.model, check.inputs, "torchscript", device="cpu")
        assert [engine(x).flatten()[0].item() for x in (check.inputs, check.more_inputs[-1])] == list(
            case["expected_fill"].values()
        )


@pytest.mark.parametrize("seed", range(3))
def test_tetris_learns_from_any_seed(seed):
    model, pieces = tetris.train(seed), tetris.pieces()
    assert model(*tetris.graph(tetris.moved(pieces, seed))).argmax(1).tolist() == list(range(8))
    assert model(*tetris.graph(-pieces)).argmax(1).tolist() == [1, 0, *range(2, 8)]


def test_the_turntable_follows_its_controls():
    model, inputs = tetris.train(), tetris.graph(tetris.pieces())
    table = tetris.Turntable(model, wb.build(model, inputs, "eager", device="cpu"))
    still = table.logits
    table.angles[0].value = 45
    torch.testing.assert_close(table.logits, still, atol=1e-3, rtol=0)
    table.mirror.value, table.backend.value = True, "torchscript"
    assert table.logits is None
    table.build()
    assert table.wait(60) and table.logits.argmax(1).tolist()[:3] == [1, 0, 2], table.message.value


@pytest.mark.slow
def test_the_suite_on_aoti_is_one_compile():
    checks = operator_conformance.original_checks() + operator_conformance.stronger_checks()
    suite = wb.compare_suite(checks, backends=["aoti"], device="cpu")
    assert suite.disagreements("aoti") == {}
    assert all("together with 46" in result.notes[0] for result in suite)


def test_a_real_disagreement_and_an_unsupported_operator_cost_only_their_own_checks():
    odd = "graph(%x : Tensor):\n  %y : Tensor = aten::special_bessel_j0(%x)\n  return (%y)"
    checks = [check for check in operator_conformance.original_checks() if "size_floordiv" in check.name]
    suite = wb.compare_suite([*checks, wb.Check("odd", odd, torch.ones(2))], backends=["onnxruntime"], device="cpu")
    assert [result.status for result in suite] == ["agrees", "differs", "unsupported"]
    assert "-22 for -23" in suite["size_floordiv_neg", "onnxruntime"].reason


def test_importing_the_package_is_light():
    code = "import sys, workbench.cli; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
