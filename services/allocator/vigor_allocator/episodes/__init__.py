"""Slots that an agent plays. The batch's owner offers them in the journal and awaits their results
(`run.episodes`). Any replica hands them to agents services (`routes`) and generates their turns
(`turns`), so the death of a replica interrupts no episode."""
