import registry

registry.KNOWN.append("maze")
