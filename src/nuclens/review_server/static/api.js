/** Requests to the review server. */

/** Send `body` to an API endpoint and return the parsed response. On failure, throw a user-facing Error. */
export async function postRequest(endpoint, body = {}) {
  const headers = { "Content-Type": "application/json", "X-Nuclens-Secret": location.hash.slice(1) };
  const response = await fetch(`api/${endpoint}`, { method: "POST", headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("nuclens review did not respond. If it has stopped, restart it and open the new link.");
  });
  const payload = await response.json().catch(() => null);
  if (!response.ok || !payload) {
    throw new Error(payload?.error ?? `The request failed with HTTP status ${response.status}.`);
  }
  return payload;
}

/** Return a string that identifies `nucleus`, for use in a Map or a Set. */
export function getKey(nucleus) {
  return `${nucleus.outline_hash} ${nucleus.image_id}`;
}
