"""From a job and a node's facts to the command that runs it. Nothing here touches a machine."""
