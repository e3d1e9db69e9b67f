from glmpatch.tuning.combining import combined


def test_each_kernel_gets_its_own_best_settings():
    base = {"up_rows": 1, "up_warps": 1, "down_tiles": 1, "stages": 1}
    timed = [
        (base, 10.0),
        (base | {"up_rows": 2}, 9.0),
        (base | {"up_warps": 2}, 8.0),  # beats the other change to this kernel, and replaces it
        (base | {"down_tiles": 2}, 9.5),
        (base | {"stages": 2}, 11.0),  # slower than the base
        (base | {"stages": 3, "down_tiles": 3}, 1.0),  # says nothing about either alone
    ]
    assert combined(timed) == base | {"up_warps": 2, "down_tiles": 2}


def test_configs_with_other_settings_are_not_mixed():
    more, fewer = {"way": 1, "own_kernel": True}, {"way": 2}
    assert combined([(more, 2.0), (fewer, 1.0)]) == more
    assert combined([(fewer, 2.0), (fewer | {"own_kernel": True}, 1.0)]) == fewer
