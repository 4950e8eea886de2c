"""ONNX files as the converters of scikit-learn and XGBoost write them, and estimators as their reference."""

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from models import one, onnx_file
from onnx import TensorProto, helper
from skl2onnx import to_onnx
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDClassifier
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC

import workbench as wb

STRING = TensorProto.STRING


def ml_file(path, nodes, inputs, outputs, **weights):
    model = onnx.load(onnx_file(path, nodes, inputs, outputs, weights))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    onnx.save(model, path)
    return path


def ml_node(operator, inputs, outputs, **attributes):
    return helper.make_node(operator, inputs, outputs, domain="ai.onnx.ml", **attributes)


def customers(rows=80):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.normal(40, 10, rows), "income (k)": random.normal(50, 20, rows)})
    frame["town"] = random.choice(["Ayr", "Bath", "Cork"], rows)
    score = (frame["age"] - 40) / 10 + 2 * (frame["town"] == "Ayr") - 2 * (frame["town"] == "Cork")
    frame.loc[::7, "age"], frame.loc[3::11, "town"] = np.nan, None
    return frame, np.where(score + random.normal(0, 0.3, rows) > 0, "stays", "leaves")


@pytest.fixture(scope="module")
def churn():
    frame, labels = customers()
    numbers = make_pipeline(SimpleImputer(), StandardScaler()), ["age", "income (k)"]
    columns = make_column_transformer(numbers, (OneHotEncoder(handle_unknown="ignore"), ["town"]))
    pipeline = make_pipeline(columns, LogisticRegression()).fit(frame, labels)
    sample = frame.dropna().astype({"age": "float32", "income (k)": "float32", "town": object})
    return to_onnx(pipeline, sample), pipeline, frame


def with_towns_swapped(proto):
    changed = onnx.ModelProto.FromString(proto.SerializeToString())
    [towns] = [x.strings for node in changed.graph.node for x in node.attribute if x.name == "cats_strings"]
    towns[0], towns[1] = towns[1], towns[0]
    return changed


def test_a_pipeline_with_texts_and_missing_values_agrees_with_its_estimator(churn):
    proto, pipeline, frame = churn
    cases = wb.inputs.edge_cases(frame, sizes={"batch": [1]})
    shuffled = frame[["town", "income (k)", "age"]].assign(unused=1)
    [result] = wb.compare(proto, shuffled, reference=pipeline, more_inputs=cases, device="cpu", timing=False)
    assert (result.name, result.status) == ("onnxruntime fp32", "agrees"), result
    assert result.outputs["output_label"].tolist() == pipeline.predict(frame).tolist()
    assert np.allclose(result.outputs["output_probability"], pipeline.predict_proba(frame), atol=1e-5)
    assert any("missing values in town" in label for label in result.input_labels)


def test_a_swapped_category_differs_and_is_named(churn):
    proto, pipeline, frame = churn
    why = wb.explain(with_towns_swapped(proto), frame, "onnxruntime", reference=pipeline, device="cpu")
    assert (why.result.status, why.cause, why.culprit) == ("differs", "categories", "town"), why
    assert "'Bath' for 'Ayr'" in why.remedy and "'Ayr' for 'Bath'" in why.remedy


def test_a_file_with_strings_is_saved_and_bundled(churn, tmp_path):
    proto, pipeline, frame = churn
    engine = wb.build(proto, frame, "onnxruntime", device="cpu")
    folder = engine.save_bundle(tmp_path / "bundle", reference=pipeline)
    row = {"age": np.float32([[30]]), "income__k_": np.float32([[50]]), "town": np.array([["Cork"]])}
    assert wb.load_engine(folder / "model.onnx", device="cpu")(**row)["output_label"].tolist() == ["leaves"]
    assert sorted(set(np.load(folder / "tests.npz")["call0_expected0"]), reverse=True) == ["stays", "leaves"]


def test_a_table_that_does_not_fit_and_an_estimator_in_the_wrong_place_are_refused(churn):
    proto, pipeline, frame = churn
    with pytest.raises(wb.WorkbenchError, match="no columns that fit the input 'town'"):
        one(proto, frame.rename(columns={"town": "city"}))
    with pytest.raises(wb.WorkbenchError, match="'age' does not hold numbers"):
        one(proto, frame.assign(age="old"))
    with pytest.raises(wb.WorkbenchError, match="as reference="):
        one(pipeline, frame)
    with pytest.raises(wb.WorkbenchError, match="not fitted"):
        one(proto, frame, reference=LogisticRegression())
    with pytest.raises(wb.WorkbenchError, match="takes strings as 'town'"):
        one(proto, None)


def test_the_estimator_gets_a_table_again_from_the_inputs_of_its_file(churn):
    proto, pipeline, frame = churn
    inputs = {"age": frame[["age"]], "income__k_": frame[["income (k)"]], "town": frame[["town"]].fillna("nan")}
    assert one(proto, inputs, reference=pipeline).status == "agrees"


def test_a_labelled_table_is_judged_by_its_task(churn, tmp_path):
    proto, pipeline, _ = churn
    frame, labels = customers(400)
    frame.assign(churn=labels).to_csv(tmp_path / "customers.csv", index=False)
    settings = {"reference": pipeline, "task": "classification"}
    result = one(proto, wb.inputs.dataset(frame.assign(churn=labels), label="churn"), **settings)
    assert result.status == "agrees" and result.metric.value == pytest.approx(pipeline.score(frame, labels))
    wrong = one(with_towns_swapped(proto), wb.inputs.dataset(tmp_path / "customers.csv", label="churn"), **settings)
    assert wrong.code == "metric_drop" and wrong.metric.reference == pytest.approx(result.metric.value)
    assert one(proto, tmp_path / "customers.csv", reference=pipeline).status == "agrees"


@pytest.mark.parametrize(
    ("estimator", "classes"),
    [(RandomForestRegressor(5, random_state=0), 2), (KMeans(3), 2), (SVC(), 3), (LinearSVC(), 2), (SGDClassifier(), 2)],
    ids=str,
)
def test_one_matrix_takes_the_columns_in_the_estimators_order(estimator, classes):
    frame = pd.DataFrame(torch.randn(40, 3).numpy(), columns=[*"abc"])
    estimator.fit(frame, frame.to_numpy()[:, :classes].argmax(1))
    assert one(to_onnx(estimator, frame.to_numpy()), frame[[*"cab"]], reference=estimator).status == "agrees"


def test_a_classifier_of_documents():
    texts = np.array(["good fine film", "bad dull film", "fine good cast", "dull bad cast"], dtype=object)
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 0, 1, 0])
    proto = to_onnx(pipeline, texts, options={TfidfVectorizer: {"locale": "C"}})
    assert one(proto, list(texts), reference=pipeline).status == "agrees"


def test_the_estimator_gets_the_numbers_before_they_are_rounded_for_the_file():
    seconds = pd.DataFrame({"time": 1.7e9 + np.arange(0.0, 400, 10)})
    estimator = make_pipeline(StandardScaler(), RandomForestRegressor(3, random_state=0)).fit(seconds, np.arange(40))
    proto = to_onnx(estimator, seconds.to_numpy("float32"))
    why = wb.explain(proto, seconds, "onnxruntime", reference=estimator, device="cpu")
    assert (why.result.status, why.cause) == ("differs", "rounded inputs"), why
    why = wb.explain(proto, wb.inputs.dataset(seconds), "onnxruntime", reference=estimator, device="cpu")
    assert (why.result.status, why.cause) == ("differs", "rounded inputs"), why


def test_a_csv_file_keeps_its_documents_its_postcodes_and_its_gaps(tmp_path):
    frame, labels = customers(120)
    frame["town"] = frame["town"].map({"Ayr": "01234", "Bath": "00777"}).fillna("90210")
    frame["review"] = np.random.default_rng(0).choice(["a good film", "dull and bad", "a bad cast"], len(frame))
    numbers, towns = (SimpleImputer(), ["age", "income (k)"]), (OneHotEncoder(handle_unknown="ignore"), ["town"])
    columns = make_column_transformer(numbers, towns, (TfidfVectorizer(), "review"))
    pipeline = make_pipeline(columns, LogisticRegression(max_iter=500)).fit(frame, labels)
    types = {"age": "float32", "income (k)": "float32", "town": object, "review": object}
    proto = to_onnx(pipeline, frame.astype(types), options={TfidfVectorizer: {"locale": "C"}})
    frame.assign(label=labels).to_csv(tmp_path / "customers.csv", index=False, na_rep="NA")
    task = wb.metric(roc_auc_score, higher_is_better=True)
    result = one(proto, tmp_path / "customers.csv", reference=pipeline, task=task)
    assert result.status == "agrees"
    assert result.metric.value == pytest.approx(roc_auc_score(labels, pipeline.predict_proba(frame)[:, 1]))


def test_a_label_of_strings_does_not_stop_the_probabilities_from_being_judged(tmp_path):
    weights, x = torch.randn(3, 4), torch.randn(20, 4)
    settings = {"coefficients": weights.flatten().tolist(), "intercepts": [0.0] * 3, "post_transform": "SOFTMAX"}
    node = ml_node("LinearClassifier", ["x"], ["label", "p"], classlabels_strings=["cat", "dog", "owl"], **settings)
    path = ml_file(tmp_path / "f.onnx", [node], {"x": ["n", 4]}, {"label": (["n"], STRING), "p": ["n", 3]})
    scores = (x @ weights.T).softmax(1)
    assert one(path, x, outputs=["p"], expected=[scores]).status == "agrees"
    assert "must match exactly" in one(path, x, expected=[(np.array(["cat"] * 20), scores)]).reason


def test_a_file_with_a_string_input(tmp_path):
    table, codes = torch.randn(3, 2), {"keys_strings": [*"abc"], "values_int64s": [0, 1, 2]}
    nodes = [ml_node("LabelEncoder", ["town"], ["i"], **codes), helper.make_node("Gather", ["table", "i"], ["y"])]
    path = ml_file(tmp_path / "f.onnx", nodes, {"town": (["n"], STRING)}, {"y": ["n", 2]}, table=table)
    assert one(path, np.array([*"acb"], dtype=object), expected=[table[[0, 2, 1]]]).status == "agrees"


def test_an_input_with_a_default_may_be_given_or_left_out(tmp_path):
    nodes, x = [helper.make_node("Mul", ["x", "gain"], ["y"])], torch.randn(4, 5)
    path = onnx_file(tmp_path / "f.onnx", nodes, {"x": [4, 5], "gain": []}, {"y": [4, 5]}, {"gain": torch.tensor(1.0)})
    halved = {"x": x, "gain": 0.5}
    assert one(path, halved, more_inputs=[x], expected=[x / 2, x]).status == "agrees"
    assert "builds the default of 'gain' in" in one(path, halved, "openvino").reason
    assert (wb.build(path, halved, "onnxruntime", device="cpu").save_bundle(tmp_path / "bundle") / "check.py").exists()


def test_an_optional_input_may_be_given_or_left_out(tmp_path):
    nodes = [
        helper.make_node("OptionalHasElement", ["bias"], ["given"]),
        helper.make_node("Cast", ["given"], ["step"], to=TensorProto.FLOAT),
        helper.make_node("Add", ["x", "step"], ["y"]),
    ]
    proto, x = onnx.load(onnx_file(tmp_path / "f.onnx", nodes, {"x": [3]}, {"y": [3]}, opset=18)), torch.randn(3)
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, [3]))
    proto.graph.input.append(helper.make_value_info("bias", kind))
    assert one(proto, x, more_inputs=[(x, x)], expected=[x, x + 1]).status == "agrees"


def stump(path):
    """NaN takes the right branch, and gives 2."""
    splits = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": [0.0] * 3}
    splits |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 0], "weights": [-1.0, 2.0]}
    settings = {f"nodes_{k}": x for k, x in splits.items()} | {f"target_{k}": x for k, x in leaves.items()}
    tree = ml_node("TreeEnsembleRegressor", ["x"], ["y"], n_targets=1, **settings)
    return ml_file(path, [tree], {"x": ["n", 1]}, {"y": ["n", 1]})


def test_a_tree_that_misroutes_missing_values_is_explained(tmp_path):
    x = torch.randn(40, 1)
    x[::5] = torch.nan
    why = wb.explain(stump(tmp_path / "f.onnx"), x, "onnxruntime", device="cpu", expected=[torch.where(x > 0, 2.0, -1)])
    assert "8 of 40" in why.result.reason and why.cause == "missing values" and "in place of NaN" in why.remedy


def test_edge_cases_have_missing_values_only_where_the_model_takes_them(tmp_path):
    x = torch.randn(40, 1)
    cases = wb.inputs.edge_cases(x)
    result = one(stump(tmp_path / "f.onnx"), x, more_inputs=cases, reference=lambda x: torch.where(x > 0, 2.0, -1))
    assert result.status == "differs" and "(missing values)" in result.reason and "also" not in result.reason
    line = LinearRegression().fit(x.numpy(), 2 * x.numpy()[:, 0])
    result = one(to_onnx(line, x.numpy()), x, more_inputs=cases, reference=line)
    assert result.status == "agrees" and not any("missing" in label for label in result.input_labels)
