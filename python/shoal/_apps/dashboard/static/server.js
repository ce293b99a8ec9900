// Asks the server, with the token from the address.

// Out of the address bar, where a screenshot would show it, but kept for a reload of this tab.
if (location.hash) {
  sessionStorage.setItem("token", location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
}
addEventListener("hashchange", () => location.reload());

export async function ask(query) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}` };
  const response = await fetch(`data?${new URLSearchParams(query)}`, { headers }).catch(() => {
    throw new Error("The server does not answer. Is `shoal dashboard`, or the tunnel to it, still running?");
  });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error), { isLasting: response.status === 401 });
  return answer;
}
