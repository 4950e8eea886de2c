"""One file for each task. It says which models and data are its own, how outputs are read, and which metric decides."""

from workbench.core.tasks import TASKS

TASKS["classification"] = "workbench.judging.tasks.classification:Classification"
TASKS["multilabel"] = "workbench.judging.tasks.multilabel:Multilabel"
TASKS["regression"] = "workbench.judging.tasks.regression:Regression"
TASKS["ranking"] = "workbench.judging.tasks.ranking:Ranking"
TASKS["tagging"] = "workbench.judging.tasks.tagging:Tagging"
TASKS["question_answering"] = "workbench.judging.tasks.question_answering:QuestionAnswering"
TASKS["embedding"] = "workbench.judging.tasks.embedding:Embedding"
TASKS["detection"] = "workbench.judging.tasks.detection:Detection"
TASKS["segmentation"] = "workbench.judging.tasks.segmentation:Segmentation"
TASKS["transcription"] = "workbench.judging.tasks.transcription:Transcription"
