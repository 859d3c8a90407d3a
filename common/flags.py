"""How a message names an option. Lower layers know only its Python keyword, and this is where that becomes a flag."""


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
