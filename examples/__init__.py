"""Programs that use only cutegen's public interface."""
