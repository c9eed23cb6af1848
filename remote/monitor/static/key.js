// The viewer's key. It is in the browser's storage, which only this port can read; a cookie would go to every port.

const NAME = `xparl-key-${document.documentElement.dataset.cluster}`;

/** The key from the address that `xparl monitor` prints. It is stored only once the monitor has accepted it. */
let offered = new URLSearchParams(location.search).get("key") || null;
if (offered) history.replaceState(null, "", location.pathname + location.hash);

/** A browser can be set to refuse storage. The key then lasts until the page is loaded again. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

export const currentKey = () => offered ?? withStorage((storage) => storage.getItem(NAME)) ?? "";

export function noteAccepted(key) {
  if (key !== offered) return;
  withStorage((storage) => {
    storage.setItem(NAME, key);
    offered = null;
  });
}

export function signOut() {
  offered = null;
  withStorage((storage) => storage.removeItem(NAME));
}
