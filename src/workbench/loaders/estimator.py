"""A fitted scikit-learn estimator or pipeline, as the reference for the file that it was converted to."""

import copy
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.core import trees
from workbench.core.errors import WorkbenchError
from workbench.core.signature import Inputs, Spec
from workbench.loaders.model import Model


def is_estimator(source: object) -> bool:
    base = sys.modules.get("sklearn.base")  # Whoever has an estimator has imported this.
    return base is not None and isinstance(source, base.BaseEstimator)


def column_called(name: str, columns: Iterable[Any]) -> Any:
    """Return the column for a file's input, or None. Converters put an underscore for any sign in a column's name."""
    alike = [column for column in columns if _plain(str(column)) == _plain(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def _plain(name: str) -> str:
    return re.sub(r"\W", "_", name).lstrip("_")


class TableArgument(trees.Leaf):
    """A DataFrame or an array that reaches the estimator as it is, and is never cast or made a tensor."""

    def __init__(self, content: Any) -> None:
        self.content = content


class EstimatorModel(Model):
    """It takes one table or array, and answers with the outputs that its file has."""

    kind = "estimator"
    description = "a scikit-learn estimator"
    is_estimator = stateless = True

    def __init__(self, source: Any) -> None:
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        super().__init__(type(source).__name__)
        try:
            check_is_fitted(source)
        except NotFittedError:
            raise WorkbenchError(f"This {self.name} is not fitted. Call its fit method first.") from None
        self.source, self.names = source, ["table"]
        self.class_names = [str(name) for name in getattr(source, "classes_", ()) if np.ndim(name) == 0]
        self.columns = [str(name) for name in getattr(source, "feature_names_in_", ())]
        self._outputs: Any = Spec()

    def __content__(self) -> Any:
        return self.source, str(self._outputs)

    def beside(self, model: Model) -> tuple[Model, Model]:
        """The model learns the names and the order of the columns, and the estimator which outputs to give."""
        model, estimator = copy.copy(model), copy.copy(self)
        model.columns = self.columns
        estimator._outputs = model.signature.outputs if model.signature else Spec()
        estimator.missing_text = model.missing_text
        return model, estimator

    def module(self, device: str = "cpu") -> nn.Module:
        return _Answers(self.source, self._outputs)

    def table_for(self, inputs: Inputs, as_given: Any) -> Any:
        """Return the data as the estimator was fitted on it.

        The user's own table goes before the file's inputs, whose rounding to float32 may be the very fault.
        """
        table = self._joined(inputs) if as_given is None else as_given
        if self.columns:
            if not trees.is_table(table) or as_given is None and not set(table.columns) & set(self.columns):
                return _with_names(np.asarray(table), self.columns)
            return table[[name for name in self.columns if name in table.columns]]
        array = np.asarray(table)
        takes_documents = not hasattr(self.source, "n_features_in_") and array.shape[1:] == (1,)
        return array[:, 0] if takes_documents and array.dtype.kind in "OU" else array

    def _joined(self, inputs: Inputs) -> Any:
        """Put the file's inputs side by side. An input of one column gives that column its name."""
        import pandas as pd

        columns = {}
        for path, leaf in trees.arrays(inputs).items():
            values = np.asarray(leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf).reshape(len(leaf), -1)
            if values.dtype == object and self.missing_text:
                values = np.where(values == self.missing_text, np.nan, values)
            for index, column in enumerate(values.T):
                name = column_called(path, self.columns or ()) if values.shape[1] == 1 else None
                columns[name or f"{path} {index}"] = column
        return pd.DataFrame(columns)


def _with_names(array: np.ndarray, names: list[str]) -> Any:
    import pandas as pd

    return pd.DataFrame(array, columns=names).infer_objects() if array.shape[1:] == (len(names),) else array


def _is_converted_to_one_score(estimator: Any) -> bool:
    """For two classes, skl2onnx's files of these declare two columns of scores, and give only the second."""
    from sklearn.linear_model import RidgeClassifier, RidgeClassifierCV
    from sklearn.pipeline import Pipeline
    from sklearn.svm import LinearSVC

    if isinstance(estimator, Pipeline):
        return _is_converted_to_one_score(estimator[-1])
    return isinstance(estimator, LinearSVC | RidgeClassifier | RidgeClassifierCV)


class _Answers(nn.Module):
    def __init__(self, estimator: Any, outputs: Any) -> None:
        super().__init__()
        self.estimator, self.outputs = estimator, outputs

    def forward(self, table: TableArgument) -> Any:
        return trees.map_leaves(lambda name, spec: self._output(table.content, name, spec), self.outputs)

    def _output(self, table: Any, name: str, spec: Spec) -> Any:
        is_label = spec.text or (spec.dtype is not None and not spec.dtype.is_floating_point)
        method = self._method(name, is_label)
        values = getattr(self.estimator, method)(table.copy())  # A step with copy=False writes into its input.
        values = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        is_table = not is_label if spec.shape is None else len(spec.shape) == 2
        if values.ndim == 1 and is_table:
            has_two_classes = len(getattr(self.estimator, "classes_", ())) == 2
            gives_one = (spec.shape and spec.shape[1] == 1) or _is_converted_to_one_score(self.estimator)
            scores_both = method == "decision_function" and has_two_classes and not gives_one
            values = np.stack([-values, values], 1) if scores_both else values[:, None]
        answer = trees.from_numpy(values)
        if not isinstance(answer, torch.Tensor):
            return answer
        if is_label:
            return answer.to(spec.dtype or answer.dtype)
        return answer.double() if spec.dtype == torch.float64 else answer.float()

    def _method(self, name: str, is_label: bool) -> str:
        if is_label:
            methods = ["predict", "transform"]
        elif name == "score_samples":
            methods = [name]
        elif getattr(self.estimator.__sklearn_tags__(), "estimator_type", "") == "regressor":
            methods = ["predict"]
        else:
            methods = ["predict_proba", "decision_function", "transform", "predict"]
        for method in methods:
            if hasattr(self.estimator, method):
                return method
        raise WorkbenchError(f"it has no {' or '.join(methods)} to give the output {name or 'of the file'}")
