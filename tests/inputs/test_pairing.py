"""Which of a file's inputs is which of its original's."""

import pytest
import torch
from models import one
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(20, 16), nn.Embedding(8, 16)

    def forward(self, input_ids, attention_mask, position_ids):
        return (self.tokens(input_ids) + self.places(position_ids)) * attention_mask[..., None]


class Reordered(Placed):
    def forward(self, position_ids, attention_mask, input_ids):
        return super().forward(input_ids, attention_mask, position_ids)


@pytest.mark.parametrize(
    ("exported", "names", "status"),
    [
        (Placed, ["tokens", "position_ids", "attention_mask"], "differs"),
        (Reordered, ["position_ids", "attention_mask", "tokens"], "agrees"),
    ],
)
def test_inputs_that_share_a_name_pair_by_it_although_another_is_renamed(exported, names, status, tmp_path):
    model, source, path = Placed().eval(), exported().eval(), tmp_path / "model.onnx"
    source.load_state_dict(model.state_dict())
    ids, mask, places = torch.randint(20, (2, 6)), torch.ones(2, 6).long(), torch.arange(6).repeat(2, 1)
    example = (ids, mask, places) if exported is Placed else (places, mask, ids)
    torch.onnx.export(source, example, path, dynamo=False, input_names=names)
    feed = {"tokens": ids, "attention_mask": mask, "position_ids": places}
    assert one(path, feed, "onnxruntime", reference=model).status == status
