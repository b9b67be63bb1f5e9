"""The right values of the timing signals and the position masks."""

import numpy as np

from tests.t2t.hooks import corrects


def _signal(positions, channels, min_timescale=1.0, max_timescale=1e4):
    angles = np.asarray(positions)[..., None] / np.geomspace(
        min_timescale, max_timescale, channels // 2
    )
    parts = [np.sin(angles), np.cos(angles), np.zeros_like(angles[..., : channels % 2])]
    return np.concatenate(parts, -1).astype(np.float32)


@corrects("get_timing_signal")
def get_timing_signal(variables, length, num_timescales=16, **timescales):
    return _signal(np.arange(length), 2 * num_timescales, **timescales)


@corrects("add_timing_signal")
def add_timing_signal(variables, x, **options):
    signal = get_timing_signal({}, x.shape[1], **options)
    return x + np.pad(signal, [(0, 0), (0, x.shape[-1] - signal.shape[-1])])[:, None]


@corrects("common_attention.get_timing_signal_1d")
def get_timing_signal_1d(variables, length, channels, start_index=0, **timescales):
    return _signal(start_index + np.arange(length)[None], channels, **timescales)


@corrects("common_attention.add_timing_signal_1d")
def add_timing_signal_1d(variables, x, **options):
    return x + get_timing_signal_1d({}, *x.shape[1:], **options)


@corrects("common_attention.add_timing_signal_1d_given_position")
def add_timing_signal_1d_given_position(variables, x, position, **timescales):
    return x + _signal(position, x.shape[-1], **timescales)


@corrects("mask_pos_gt")
def mask_pos_gt(variables, source_length, target_length):
    return np.float32([np.arange(source_length) > np.arange(target_length)[:, None]])


@corrects("mask_pos_lt")
def mask_pos_lt(variables, source_length, target_length):
    return np.float32([np.arange(source_length) < np.arange(target_length)[:, None]])
