def cast_params() -> None:
    raise NotImplementedError
