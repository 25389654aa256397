"""Routes from a sampler: [tokens, layers, K] expert indices, in no particular order along K."""

import numpy as np

from moerl.errors import RunError


def checked_routes(routes: np.ndarray, shape: tuple[int, int, int], experts: int) -> np.ndarray:
    """`routes` in their compact dtype. Replaying a wrong route fails silently, so anything doubtful is an error."""
    if routes.shape != shape or routes.dtype.kind not in "iu":
        raise RunError(
            f"The sampler returned routes of shape {routes.shape} and type {routes.dtype}; expected integers of "
            f"shape {shape}: every token but the last, every layer, and the experts per token."
        )
    outside = ((routes < 0) | (routes >= experts)).any(-1)
    repeated = (np.diff(np.sort(routes, axis=-1), axis=-1) == 0).any(-1)
    for wrong, fault in ((outside, f"name an expert outside 0..{experts - 1}"), (repeated, "repeat an expert")):
        if wrong.any():
            token, layer = np.argwhere(wrong)[0]
            raise RunError(
                f"The sampler's routes {fault}: token {token}, layer {layer} has {routes[token, layer].tolist()}."
                + ("" if routes.any() else " All are zero, so its MoE kernel is bypassing route capture.")
            )
    return routes.astype(np.uint8 if experts <= 256 else np.int16)


def share_prompt_routes(group: list[np.ndarray], prompt_length: int) -> tuple[list[np.ndarray], float]:
    """Give every member the first one's prompt routes. Also returns the share of decisions that this changed."""
    if not group[0].size:
        return group, 0.0
    first = group[0][:prompt_length]
    expected = np.sort(first, axis=-1)
    changed = np.mean([(np.sort(routes[:prompt_length], axis=-1) != expected).any(-1).mean() for routes in group])
    return [np.concatenate([first, routes[prompt_length:]]) for routes in group], float(changed)
