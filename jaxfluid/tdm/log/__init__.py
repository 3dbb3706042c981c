"""Click logs: who touched which item, and when."""

from jaxfluid.tdm.log._log import Log as Log
