"""`top_images`: the paths behind the image hashes in a correction."""

from iid_correct.correction.correction import Correction
from iid_correct.data.sources import ImagesInput, open_images


def top_images(correction: Correction, images: ImagesInput) -> dict[int, list[str]]:
    """Look up each suspect's highest-scoring images.

    Args:
        correction: The result of `learn`.
        images: The images that it was learned on.

    Returns:
        Up to 10 paths for each suspect's id, highest score first.

    Raises:
        DataError: If `images` does not exist or is empty.
    """
    source = open_images(images)
    paths = {source.compute_image_key(name): name for name in source.names}
    return {
        suspect.id: [paths[key] for key in suspect.image_keys if key in paths]
        for suspect in correction.suspects
    }
