"""What can go wrong between a file and a launch."""


class SpirvError(RuntimeError):
    """A module cannot be loaded, or a kernel cannot be launched.

    `code` is the name of the driver's result. A fault that is caught before the driver sees it has the name
    that Level Zero gives to such a fault. `build_log` is what the driver's compiler said, if it has run.
    """

    def __init__(self, code: str, message: str, build_log: str = "") -> None:
        super().__init__(code, message, build_log)
        self.code, self.build_log = code, build_log

    def __str__(self) -> str:
        summary = f"{self.args[1]} ({self.code})"
        return f"{summary}\nBuild log:\n{self.build_log}" if self.build_log else summary


class MissingModuleError(SpirvError, FileNotFoundError):
    """There is no file at a module's path."""


class ToolchainError(RuntimeError):
    """Something cannot be compiled here. The message says what to install, or what the compiler said."""
