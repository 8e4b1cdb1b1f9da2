"""Every way in which a request can fail, with TGI's status and `error_type` for it."""

from tgi_proto.errors import headline
from tgi_router.settings import MAX_ERROR_CHARACTERS


class ApiError(Exception):
    status = 422
    error_type = "validation"
    prefix = ""
    metric = "validation"  # the `err` label of tgi_request_failure
    flag: str | None = None  # the one that sets the limit which the request is past

    def __init__(self, detail: str = "", *, code: str | None = None, flag: str | None = None) -> None:
        if len(detail) > MAX_ERROR_CHARACTERS:  # templates and grammar compilers quote their input
            detail = f"{detail[: MAX_ERROR_CHARACTERS // 2]} ... {detail[-MAX_ERROR_CHARACTERS // 2 :]}"
        flag = flag or self.flag
        self.words = self.prefix + detail  # TGI's, where it has such an error
        self.hint = f"the server's {flag} sets this limit" if flag else None
        super().__init__(f"{self.words} ({self.hint})" if flag else self.words)
        self.code = code  # OpenAI's, where it has one
        self._detail = detail

    def for_log(self) -> str:
        """Without any part that may quote the request."""
        return self.prefix + headline(self._detail)


class BodyError(ApiError):
    """The request was not read. TGI answers these in plain text."""

    def __init__(self, status: int, detail: str, *, code: str | None = None, flag: str | None = None) -> None:
        super().__init__(detail, code=code, flag=flag)
        self.status = status


class InvalidInput(ApiError):
    prefix = "Input validation error: "


class Overloaded(ApiError):
    status = 429
    error_type = metric = "overloaded"
    prefix = "Model is overloaded"
    flag = "--max-concurrent-requests"


class GenerationFailed(ApiError):
    status = 424
    error_type = metric = "generation"
    prefix = "Request failed during generation: "


class TemplateFailed(ApiError):
    error_type = "template_error"
    metric = "template"
    prefix = "Template error: "


class ToolError(ApiError):
    error_type = "tool_error"
    prefix = "Tool error: "


class SuffixGiven(ApiError):
    error_type = "suffix not supported"
    prefix = "Suffix is not supported and can be achieved by preprocessing the prompt."


class TooManyPrompts(ApiError):
    error_type = "batch size exceeded"
    prefix = "Number of prompts exceeds the maximum allowed batch size of "
    flag = "--max-client-batch-size"


class NoInstances(ApiError):
    error_type = prefix = "Input validation error"
