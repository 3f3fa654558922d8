"""From a model's name to its files on disk, which are downloaded from Hugging Face if the cache lacks them."""

import errno
import re
from pathlib import Path

from ..errors import ModelError
from ..settings import PathName
from .card import UNI, EncoderConfig
from .serialization import DEMO_FILE, MODEL_FILE_NAME

PUBLISHED = "mist"
PUBLISHED_HUB_ID = "faceless-void/UNIStainNet"
PUBLISHED_FILE = "mist_multistain_last.ckpt"
DEMO = "demo"
CACHE_ERROR_CODES = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST)


def resolve_model_path(model: str | Path, download: bool = True) -> Path:
    """Return the file for a model's name, Hugging Face id, run directory or path.

    Raises:
        ModelError: There is no such model, or it is not cached and cannot, or may not, be downloaded.
    """
    if model == DEMO:
        return DEMO_FILE
    if model in (PUBLISHED, PUBLISHED_HUB_ID):
        return fetch_file(PUBLISHED_HUB_ID, PUBLISHED_FILE, "model", download)
    path = Path(model)
    if path.is_dir():
        if not (path / MODEL_FILE_NAME).is_file():
            hint = "Give a run directory that has saved a checkpoint."
            raise ModelError(f"{path} has no {MODEL_FILE_NAME}.", parameter="model", hint=hint)
        return path / MODEL_FILE_NAME
    if path.is_file():
        return path
    is_path = path.parent.is_dir() or path.suffix in {".ckpt", ".safetensors", ".pt", ".pth"}
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not is_path:
        return fetch_file(model, MODEL_FILE_NAME, "model", download)
    hint = f"Give {PUBLISHED}, {DEMO}, identity, a Hugging Face id, a model file, a .ckpt file or a run directory."
    raise ModelError(f"There is no model {str(model)!r}.", parameter="model", hint=hint)


def resolve_encoder_path(config: EncoderConfig, local_path: PathName | None = None, download: bool = True) -> Path:
    """Return the encoder's weights: `local_path` if it is given, or else the file from Hugging Face.

    Raises:
        ModelError: The file is missing and cannot, or may not, be downloaded.
    """
    hint = f"Set `encoder_weights` to a copy of {config.weights_file} from {config.hub_id}."
    if local_path is None:
        if "/" not in config.hub_id:  # A directory's name must not be looked up on Hugging Face.
            message = f"The model was trained with the encoder in a local directory, {config.hub_id}."
            raise ModelError(message, parameter="encoder_weights", hint=hint)
        return fetch_file(config.hub_id, config.weights_file, "encoder_weights", download)
    if not Path(local_path).is_file():
        raise ModelError(f"{local_path} does not exist.", parameter="encoder_weights", hint=hint)
    return Path(local_path)


def fetch_file(hub_id: str, file_name: str, parameter: str | None = None, download: bool = True) -> Path:
    """Return one file of a Hugging Face repository. A cached file needs no network.

    Args:
        hub_id: OWNER/NAME, in any letter case.
        file_name: The file in that repository.
        parameter: The parameter that accepts a local copy instead, for the error's hint.
        download: Whether a file that is not cached is downloaded.

    Raises:
        ModelError: The file is unavailable. Its `message` has the cause and how to obtain access.
    """
    import huggingface_hub
    from huggingface_hub import errors

    # A proxy, or a token with too few permissions, hides the gate behind other errors.
    is_gated = hub_id.casefold() == UNI.hub_id.casefold()
    try:
        for spelling in (hub_id, *_list_cached_spellings(hub_id)):
            if isinstance(cached_path := huggingface_hub.try_to_load_from_cache(spelling, file_name), str):
                return Path(cached_path)
        if download:
            return Path(huggingface_hub.hf_hub_download(hub_id, file_name))
        cause = "It has not been downloaded: run `wsi-stain models download`."
    except errors.GatedRepoError:
        is_gated, cause = True, "Access was denied."
    except errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError:
        cause = "Hugging Face does not list it: check the name, and if it is private, run `hf auth login`."
    except Exception as error:  # The hub's HTTP client has its own exception types, which vary with its version.
        cause = _describe_download_error(error)
    if is_gated:
        login = " for the account that is logged in" if huggingface_hub.get_token() else ", then run `hf auth login`"
        cause += f" The repository is gated: ask for access at https://huggingface.co/{hub_id}{login}."
    hint = f'Or set `{parameter}` to a local copy. To try the tool, `model="demo"` needs no download or account.'
    raise ModelError(f"Cannot get {file_name} of {hub_id}. {cause}", parameter=parameter, hint=parameter and hint)


def _list_cached_spellings(hub_id: str) -> list[str]:
    """Hugging Face ignores the letter case of an id, but its cache keeps the spelling of the download."""
    from huggingface_hub import constants

    names = (path.name.removeprefix("models--") for path in Path(constants.HF_HUB_CACHE).glob("models--*"))
    return [spelling for name in names if (spelling := name.replace("--", "/")).casefold() == hub_id.casefold()]


def _describe_download_error(error: Exception) -> str:
    """Return the cause and its remedy. The hub reports most failures as a missing connection, chained to the cause."""
    from huggingface_hub import constants, errors

    cause: BaseException | None = error
    while cause:
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "It is not cached, and HF_HUB_OFFLINE is set: unset it, or set HF_HOME to a cache that has the file."
        if isinstance(cause, errors.HfHubHTTPError):
            if (status_code := cause.response.status_code) in (401, 403):
                return (
                    f"Access was denied (HTTP {status_code}). Run `hf auth login` with a valid token that may read "
                    "gated repositories, and check HF_TOKEN and any proxy."
                )
            return f"The server answered HTTP {status_code}. Try again later."
        if isinstance(cause, OSError) and cause.errno in CACHE_ERROR_CODES and (cause.filename or cause is error):
            return (
                f"The cache {constants.HF_HUB_CACHE} is not writable ({cause.strerror}). "
                "Set HF_HOME to a writable directory with enough space."
            )
        cause = cause.__cause__
    return (
        f"The download failed ({type(error).__name__}). With no network, run `wsi-stain models download` "
        "on another machine and copy its Hugging Face cache."
    )
