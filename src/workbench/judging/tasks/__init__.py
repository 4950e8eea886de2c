"""One file for each task. It says which models and data are its own, how outputs are read, and which metric decides."""

from workbench.core.tasks import TASKS

TASKS["classification"] = "workbench.judging.tasks.classification:Classification"
TASKS["embedding"] = "workbench.judging.tasks.embedding:Embedding"
TASKS["detection"] = "workbench.judging.tasks.detection:Detection"
TASKS["segmentation"] = "workbench.judging.tasks.segmentation:Segmentation"
TASKS["transcription"] = "workbench.judging.tasks.transcription:Transcription"
