"""The files of a model on the Hugging Face hub, or in a folder of the same layout."""

import json
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from workbench.core.errors import Unavailable, WorkbenchError, one_line

_NAME = re.compile(r"(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<file>[^@]+))?")


class Repository:
    """A local folder, from which nothing is downloaded."""

    timm_prefix = "local-dir"

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, str(folder)

    def file(self, name: str) -> Path | None:
        """Return the file's path, or None if the repository is known not to have it."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise WorkbenchError(f"{self.name} names the file {name}, which lies outside it.")
        return path if (path := self.folder / name).exists() else None

    def required(self, name: str) -> Path:
        if path := self.file(name):
            return path
        raise WorkbenchError(f"{self.name} has no {name}.")

    def json(self, name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := self.file(name)) else None

    def fetch(self, pattern: str) -> None:
        """Put every file whose name matches in `folder`, for a library that will read it from there."""

    def origin(self, file: str) -> str:
        """Return a note on where the weights came from."""
        return ""


class HubRepository(Repository):
    """One commit of a repository on the hub. Its files are downloaded into `folder` as they are asked for."""

    timm_prefix = "hf-hub"

    def __init__(self, repository: str, revision: str | None) -> None:
        import huggingface_hub as hub

        self._repository, self.name = repository, f"{repository}@{revision}" if revision else repository
        with self._downloading("its config.json"), _without_hub_bars():  # They show even for a cached file.
            self.folder = Path(hub.snapshot_download(repository, revision=revision, allow_patterns="config.json"))
        self._commit = self.folder.name
        self._listing: list[str] | None = None  # a cache that another program filled may have none
        with suppress(hub.errors.CachedRepoTreeNotFoundError):
            self._listing = [entry.path for entry in hub.get_cached_repo_tree(repository, revision=self._commit)]

    def file(self, name: str) -> Path | None:
        import huggingface_hub as hub

        if (path := super().file(name)) or (self._listing is not None and name not in self._listing):
            return path
        if hub.try_to_load_from_cache(self._repository, name, revision=self._commit) is not None:
            return None  # the cache remembers that there is no such file
        with self._downloading(name), suppress(hub.errors.RemoteEntryNotFoundError):
            return Path(hub.hf_hub_download(self._repository, name, revision=self._commit))
        return None

    def fetch(self, pattern: str) -> None:
        for name in self._listing or ():
            if re.fullmatch(pattern, name):
                self.required(name)

    def origin(self, file: str) -> str:
        return f"The model is {file} of hf://{self._repository}, at revision {self._commit}."

    @contextmanager
    def _downloading(self, what: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.RevisionNotFoundError:
            raise WorkbenchError(f"hf://{self.name} names a revision that the repository does not have.") from None
        except errors.LocalEntryNotFoundError as error:
            raise Unavailable(
                f"hf://{self.name} cannot be downloaded: no network, or no access to it, and the hub's cache "
                f"lacks {what}. Load it once while online, or pass a folder that holds it."
            ) from error
        except errors.HfHubHTTPError as error:
            raise WorkbenchError(f"hf://{self.name} cannot be downloaded: {one_line(error)}") from error


def _without_hub_bars() -> AbstractContextManager[object]:
    from huggingface_hub import utils

    return nullcontext() if utils.are_progress_bars_disabled() else utils.disable_progress_bars()


def on_the_hub(name: str) -> tuple[HubRepository, str]:
    """Return the repository and the file, if any, of `owner/name@revision/path`; the last two parts are optional."""
    if not (parts := _NAME.fullmatch(name.strip("/"))):
        raise WorkbenchError(
            f"A hub name looks like hf://owner/name or hf://owner/name@revision/file, not hf://{name}."
        )
    return HubRepository(parts["repository"], parts["revision"] and unquote(parts["revision"])), parts["file"] or ""
