import itertools
import json

import pytest
from language import IDS, letter_tokenizer, llama, t5

import workbench as wb


def read(given):
    """The texts that the model gets."""
    made = wb.inputs.prompts(given, llama(vocab_size=128), new_tokens=4, tokenizer=letter_tokenizer())
    return ["".join(map(chr, ids)) for ids in made.encoded]


def json_lines(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_prompt_may_end_in_a_file_name():
    texts = ["how do I play song.wav", "song.flac"]
    assert read(texts) == texts and read(texts[0]) == texts[:1]


def test_endless_prompts_are_refused_and_a_generator_that_ends_is_read():
    with pytest.raises(wb.WorkbenchError, match="did not end"):
        read(itertools.repeat("again"))
    assert read(itertools.repeat("again", 2)) == ["again", "again"]


def test_absurd_new_tokens_are_refused_for_a_model_without_a_context():
    with pytest.raises(wb.WorkbenchError, match="new_tokens is at most"):
        wb.inputs.prompts(IDS, t5(), new_tokens=10**12)


def test_the_gate_knows_prompts_in_any_order_and_batch_size():
    model = llama()
    given = ((IDS, 1), (IDS[::-1], 2), (IDS[:2], 1))
    first, shuffled, fewer = (wb.inputs.prompts(ids, model, batch_size=size) for ids, size in given)
    assert first.items_fingerprint == shuffled.items_fingerprint != fewer.items_fingerprint


def test_a_prompt_in_jsonl_keeps_its_last_line_break(tmp_path):
    texts = ["def add(a, b):\n", "  play song.wav"]
    assert read(json_lines(tmp_path / "code.jsonl", *({"prompt": text} for text in texts))) == texts


@pytest.mark.parametrize("others", [{"task_id": "a/0", "entry_point": "add"}, {"note": ""}, {"label": ""}])
def test_a_table_of_prompts_needs_no_labels(others, tmp_path):
    rows = [{"prompt": "One"} | dict.fromkeys(others, "first"), {"prompt": "Two"} | others]
    assert read(json_lines(tmp_path / "prompts.jsonl", *rows)) == ["One", "Two"]
