"""The generator's parts: specs, tiles, pipelines, plans and rendering. They know no family."""
