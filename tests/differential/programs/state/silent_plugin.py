import registry

registry.KNOWN.append("unused")
