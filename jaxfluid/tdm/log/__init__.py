"""Click logs: who touched which item, and when."""

from jaxfluid.tdm.log._log import Log as Log
from jaxfluid.tdm.log._read import read_log as read_log
from jaxfluid.tdm.log._write import check_recommendations as check_recommendations
from jaxfluid.tdm.log._write import write_recommendations as write_recommendations
