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
    ranked = np.sort(routes, axis=-1)
    if routes.size and (ranked.min() < 0 or ranked.max() >= experts):
        _refuse(routes, (routes < 0) | (routes >= experts), f"name an expert outside 0..{experts - 1}")
    if (repeated := ranked[..., 1:] == ranked[..., :-1]).any():
        _refuse(routes, repeated, "repeat an expert")
    return routes.astype(np.uint8 if experts <= 256 else np.int16)


def _refuse(routes: np.ndarray, wrong: np.ndarray, fault: str) -> None:
    token, layer, _ = np.argwhere(wrong)[0]
    raise RunError(
        f"The sampler's routes {fault}: token {token}, layer {layer} has {routes[token, layer].tolist()}."
        + ("" if routes.any() else " All are zero, so its MoE kernel is bypassing route capture.")
    )


def share_prompt_routes(group: list[np.ndarray], prompt_length: int) -> tuple[list[np.ndarray], float]:
    """Give every member the first one's prompt routes. Also returns the share of decisions that this changed."""
    if not group[0].size:
        return group, 0.0
    first = group[0][:prompt_length]
    ranked = np.sort([routes[:prompt_length] for routes in group], axis=-1)
    changed = (ranked != ranked[0]).any(-1).mean()
    return [np.concatenate([first, routes[prompt_length:]]) for routes in group], float(changed)
