def memory_report() -> None:
    raise NotImplementedError
