"""What other servers do over HTTP, and llamasup only on its command line."""

from llamasup.proxy.http.response import HTTPError

PULL = "To download one, run `llamasup pull hf:OWNER/REPO` on the server."
REMOVE = "To delete one, run `llamasup rm NAME` on the server."


def not_over_http(advice: str) -> HTTPError:
    return HTTPError(501, f"No route adds or removes a model. {advice}", final=True)
